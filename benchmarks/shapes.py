"""The parameter shapes of well-known models, written out so that no model library is needed."""

import math
import random


def resnet50():
    def convolution(out, into, size):
        return [(out, into, size, size), (out,), (out,)]  # with its batch norm

    shapes, channels = convolution(64, 3, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += convolution(width, channels, 1) + convolution(width, width, 3)
            shapes += convolution(4 * width, width, 1)
            if block == 0:
                shapes += convolution(4 * width, channels, 1)
            channels = 4 * width
    return [*shapes, (1000, 2048), (1000,)]


def gpt2():
    width = 768
    norm = [(width,), (width,)]
    attention = [(width, 3 * width), (3 * width,), (width, width), (width,)]
    mlp = [(width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    return [(50257, width), (1024, width), *12 * (norm + attention + norm + mlp), *norm]


def small_tensors(count=1000):
    generator = random.Random(0)
    return [(generator.randint(1, 4096),) for _ in range(count)]


def transformer(width, depth):
    """Those of `models.transformer`. A width of 2048 and a depth of 20 make 1B parameters."""
    attention = [(3 * width, width), (3 * width,), (width, width), (width,)]
    mlp = [(4 * width, width), (4 * width,), (width, 4 * width), (width,)]
    return [(256, width), *depth * (attention + mlp + 4 * [(width,)]), (256, width), (256,)]


def describe(shapes):
    return f"{sum(map(math.prod, shapes)) / 1e6:,.1f}M parameters in {len(shapes)} tensors"
