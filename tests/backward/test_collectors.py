"""What collectors do for a GPU's sake, shown with stand-ins for its streams and collectives."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from lightning_stable_opt import functional, register_gradient_release
from lightning_stable_opt.backward import collectors, ddp
from lightning_stable_opt.kernels.spec import COLUMNS, SKIPPED
from lightning_stable_opt.optim.parameters import Names
from lightning_stable_opt.optim.report import Report, Skips
from tests.support import OPTIMIZERS, assert_same, give_gradients, parameters


@pytest.fixture
def gpu(monkeypatch):
    """Set `stream` to a name. `events` lists the waits and the recorded uses."""
    device = SimpleNamespace(stream="a", events=[])

    @dataclass
    class Stream:
        name: str

        def wait_stream(self, other):
            device.events.append(f"{self.name} waits for {other.name}")

    def record(tensor, stream):
        device.events.append(f"{stream.name} uses {len(tensor)}")

    device.sink = lambda params, _: device.events.append(f"{device.stream} steps {list(map(len, params))}")
    monkeypatch.setattr(collectors, "current_stream", lambda _: Stream(device.stream))
    monkeypatch.setattr(torch.Tensor, "record_stream", record)
    return device


@pytest.fixture
def sent(monkeypatch):
    """The buckets that were all-reduced, over a network so slow that none completes by itself."""
    buckets = []

    def all_reduce(tensor, **_):
        buckets.append(bucket := SimpleNamespace(values=tensor.clone(), awaited=False))
        return SimpleNamespace(wait=lambda: setattr(bucket, "awaited", True), is_completed=lambda: False)

    monkeypatch.setattr(dist, "all_reduce", all_reduce)
    monkeypatch.setattr(dist, "get_world_size", lambda _: 2)
    return buckets


def with_gradients(*lengths):
    params = parameters([(length,) for length in lengths])
    give_gradients(params, 0)
    return params


def test_the_current_stream_is_that_of_the_tensors_own_device(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda index: f"of GPU {index}")
    assert collectors.current_stream(SimpleNamespace(is_cuda=True, get_device=lambda: 1)) == "of GPU 1"
    assert collectors.current_stream(torch.ones(1)) is None


def test_a_bundle_waits_for_the_streams_that_made_its_gradients(gpu, monkeypatch):
    monkeypatch.setitem(collectors.BUNDLE_BYTES, "cpu", 24)
    bundler = collectors.Bundler(gpu.sink)
    for gpu.stream, param in zip("aabbc", with_gradients(1, 2, 3, 6, 4), strict=True):
        bundler.add(param)
    gpu.stream = "main"
    bundler.finish()
    assert gpu.events == [
        *("b waits for a", "b uses 1", "b uses 2", "b steps [1, 2, 3]"),
        "b steps [6]",
        *("main waits for c", "main uses 4", "main steps [4]"),
    ]


def test_a_bucket_waits_for_the_streams_that_made_its_gradients(gpu, sent):
    params = with_gradients(8, 16)
    reducer = ddp.Reducer(ddp.Order([params], set(), set()), None, gpu.sink)
    for gpu.stream, param in zip("ab", params, strict=True):
        reducer.add(param)
    gpu.stream = "main"
    reducer.finish()
    assert gpu.events == [
        "b waits for a",
        "b uses 8",
        "main waits for b",
        "main uses 26",
        "main steps [8, 16]",
    ]


def test_a_cpu_batches_small_gradients_but_holds_only_a_small_share():
    params, calls = with_gradients(*[2**12] * 400, 2**18), []
    bundler = collectors.Bundler(lambda params, _: calls.append(len(params)))
    for given, param in enumerate(params, 1):
        bundler.add(param)
        assert given - sum(calls) <= given / 16
    assert sum(calls) == len(params) and len(calls) < 100


def test_a_second_gradient_within_one_bundle_is_not_stepped_twice(monkeypatch):
    monkeypatch.setitem(collectors.BUNDLE_BYTES, "cpu", 2**20)
    model = torch.nn.Linear(2, 2)
    with register_gradient_release(model, OPTIMIZERS["lars"](model.parameters())):
        x = torch.ones(2, requires_grad=True)
        for _ in range(2):
            x = torch.utils.checkpoint.checkpoint(model, x, use_reentrant=True)
        with pytest.raises(RuntimeError, match="second gradient"):
            x.sum().backward()


def test_a_bucket_holds_no_uninitialised_memory(sent, monkeypatch):
    monkeypatch.setattr(torch, "empty", lambda size, **options: torch.full((size,), torch.nan, **options))
    params = with_gradients(3, 9, 5)
    reducer = ddp.Reducer(ddp.Order([params], {id(params[1])}, set()), None, collectors.put_back)
    reducer.add(params[0])
    reducer.add(params[2])
    assert len(sent[0].values) == 8 + 16 + 8 + 3 and sent[0].values.isfinite().all()


def test_buckets_in_flight_are_limited_by_their_bytes(sent):
    params = with_gradients(80, *[8] * 11, 80)
    reducer = ddp.Reducer(ddp.Order([[param] for param in params], set(), set()), None, collectors.put_back)
    in_flight = []
    for param in params:
        reducer.add(param)
        in_flight.append(sum(not bucket.awaited for bucket in sent))
        assert reducer._taken.size <= 2 * params[0].nbytes
    assert in_flight == [*range(1, 12), 11, 11]


@pytest.mark.parametrize("way", ["step", "release", "functional"])
def test_stepping_during_graph_capture_raises_and_changes_nothing(way, monkeypatch):
    model = torch.nn.Linear(2, 1, bias=False)
    before, optimizer = model.weight.clone(), OPTIMIZERS["stableadamw"](model.parameters())
    if way == "release":
        register_gradient_release(model, optimizer)
    loss = model(torch.ones(2)).sum()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="CUDA graph capture"):
        loss.backward()
        if way == "functional":
            functional.lars([model.weight], [model.weight.grad], None, lr=1.0, step=torch.tensor(0))
        optimizer.step()
    assert_same(model.weight, before)
    assert not any(optimizer.state.values())


def test_skipped_tensors_are_counted_on_each_device_apart():
    # torch refuses to mix two unrelated subclasses, as it does two GPUs.
    gpus = [type("OnGpu", (torch.Tensor,), {"device": f"cuda:{n}", "is_cpu": False}) for n in range(2)]
    skips, stats = Skips(Names()), torch.zeros(2, COLUMNS)
    stats[0, SKIPPED] = 1
    for gpu in (*gpus, gpus[0]):
        skips.add(Report([], stats.as_subclass(gpu)))
    with pytest.warns(UserWarning, match="NaN"):
        assert skips.read() == 3
