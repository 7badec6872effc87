"""The probe passes the real kernels, and catches each way in which a kernel could be wrong."""

from itertools import product

import pytest
import torch

from lightning_stable_opt.kernels import probe
from lightning_stable_opt.kernels.algorithms import NORMS
from lightning_stable_opt.kernels.spec import ABS, UPDATE_SQUARES, Batch, Kind
from lightning_stable_opt.kernels.torch_backend import TorchBackend
from tests.kernels.kinds import ADAM, BF16, DEVICE, F16, F32, I8, LARS, kind_of, sum_kinds

KINDS = {rule: kind_of(rule, BF16, BF16, True) for rule in (ADAM, LARS)}
KIND = KINDS[ADAM]


@pytest.fixture
def triton_backend():
    pytest.importorskip("triton")
    from lightning_stable_opt.kernels import triton_backend

    return triton_backend


@pytest.mark.parametrize("state", [None, F32, BF16, I8], ids=str)
@pytest.mark.parametrize(
    ("weight", "compensated"), [(F32, False), *product([BF16, F16], [False, True])], ids=str
)
def test_the_triton_kernels_pass(triton_backend, weight, state, compensated):
    kinds = [kind_of(rule, weight, state, compensated) for rule in ((ADAM, LARS) if state else (LARS,))]
    for kind in kinds if state or compensated else [*kinds, Kind(NORMS, DEVICE, weight, ())]:
        assert triton_backend.TritonBackend.takes(kind)
        probe.check(triton_backend.TritonBackend(kind))


@pytest.mark.parametrize("weight", [F32, BF16, F16], ids=str)
def test_the_triton_kernels_for_a_sum_of_gradients_pass(triton_backend, weight):
    for kind in sum_kinds(weight):
        assert triton_backend.TritonBackend.takes(kind)
        probe.check(triton_backend.TritonBackend(kind))


@pytest.mark.parametrize(("which", "key"), [(0, "sum"), (0, "sum_scale"), (1, "weight")])
def test_a_sum_of_gradients_that_is_not_written_is_caught(which, key):
    class Forgetful(TorchBackend):
        def measure(self, batch):
            return super().measure(Batch.of(self.kind, list(map(with_tensor(key, torch.clone), batch.items))))

    with pytest.raises(probe.Disagreement, match=f"of {key} are wrong"):
        probe.check(Forgetful(sum_kinds(BF16)[which]))


def test_a_kernel_that_misses_its_last_block_is_caught(triton_backend, monkeypatch):
    assert triton_backend.block.BLOCK.value < probe.RAGGED
    update = triton_backend.TritonBackend._update
    monkeypatch.setattr(
        triton_backend.TritonBackend,
        "_update",
        lambda self, table, stats: update(self, table._replace(blocks=table.blocks - 1), stats),
    )
    with pytest.raises(probe.Disagreement, match="weight"):
        probe.check(triton_backend.TritonBackend(KIND))


@pytest.mark.parametrize("faulty", ["_measure", "_reduce", "_apply"])
def test_a_triton_whose_direct_launch_differs_from_its_first_is_caught(triton_backend, faulty):
    backend = triton_backend.TritonBackend(KIND)
    variant = getattr(backend, faulty)
    kernel, options = variant.kernel, {}

    class Misreading:
        """The kernel and its machine code, which reads a grid from the other end and so runs one program."""

        def __getitem__(self, grid):
            def launch(*arguments, **given):
                options.update(given)
                kernel[grid[-1:]](*arguments, **options)
                return self

            return launch

    variant.kernel = Misreading()
    with pytest.raises(probe.Disagreement):
        probe.check(backend)


class Faulty(TorchBackend):
    """Steps each item as `distort` leaves it."""

    def __init__(self, kind, distort):
        super().__init__(kind)
        self.distort = distort

    def step(self, batch):
        distorted = Batch.of(self.kind, list(map(self.distort, batch.items)), batch.clipping)
        return super().step(distorted._replace(factors=batch.factors, sizes=batch.sizes))


def with_scalars(**changes):
    return lambda item: item._replace(scalars=item.scalars._replace(**changes))


def with_tensor(key, change):
    return lambda item: item._replace(tensors=item.tensors | {key: change(item.tensors[key])})


FAULTS = {
    "adam's decay": (ADAM, with_scalars(decay=0.0)),
    "adam's eps": (ADAM, with_scalars(eps=0.0)),
    "update clipping": (ADAM, with_scalars(update_clipping=False)),
    "nesterov": (LARS, with_scalars(nesterov=False)),
    "skipping": (LARS, with_scalars(skip_nonfinite=False)),
    "rounding bits": (ADAM, lambda item: item._replace(seed=item.seed ^ 0x80808080)),
    "compensation not written": (LARS, with_tensor("kahan_comp", torch.clone)),
    "moment not written": (ADAM, with_tensor("exp_avg", torch.clone)),
    "gradient written": (ADAM, with_tensor("grad", lambda grad: grad.neg_().neg())),
    "misaligned load": (LARS, with_tensor("grad", lambda grad: grad.roll(grad.storage_offset()))),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_update_is_caught(fault):
    rule, distort = FAULTS[fault]
    probe.check(Faulty(KINDS[rule], lambda item: item))
    with pytest.raises(probe.Disagreement):
        probe.check(Faulty(KINDS[rule], distort))


@pytest.mark.parametrize("key", ["exp_avg", "exp_avg_sq", "exp_avg_scale", "exp_avg_sq_scale", "kahan_comp"])
def test_codes_or_scales_that_are_not_written_are_caught(key):
    kind = kind_of(ADAM, BF16, I8, True)
    probe.check(Faulty(kind, lambda item: item))
    with pytest.raises(probe.Disagreement):
        probe.check(Faulty(kind, with_tensor(key, torch.clone)))


def test_a_wrong_norm_is_caught():
    class WrongNorm(TorchBackend):
        def measure(self, batch):
            stats = super().measure(batch)
            stats[:, ABS] *= 1.0001
            return stats

    with pytest.raises(probe.Disagreement, match="statistics"):
        probe.check(WrongNorm(KIND))


@pytest.mark.parametrize("aligned", [False, True])
def test_wrong_sizes_are_caught_in_either_arm_of_a_kernel(aligned):
    class WrongSizes(TorchBackend):
        def step(self, batch):
            stats = super().step(batch)
            if aligned == (batch.items[0].tensors["grad"].storage_offset() == 0):
                stats[:, UPDATE_SQUARES] *= 1.0001
            return stats

    with pytest.raises(probe.Disagreement, match="statistics"):
        probe.check(WrongSizes(KIND))


def test_the_callers_generator_and_modes_play_no_part(triton_backend):
    state = torch.get_rng_state()
    with torch.device("meta"), torch.autocast(DEVICE.type, dtype=BF16), torch.inference_mode():
        probe.check(triton_backend.TritonBackend(KIND))
    assert torch.get_rng_state().equal(state)
