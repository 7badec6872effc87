"""`state_dtype=torch.int8`: sizes, accuracy against float64 and torch, bad input, and saved state."""

import copy
import io
import math
import warnings

import pytest
import torch
from torch.profiler import profile

from lightning_stable_opt import StableAdamW, register_gradient_release
from tests.support import OPTIMIZERS, assert_same, give_gradients, parameters, train

F32, BF16, I8 = torch.float32, torch.bfloat16, torch.int8
SHAPES = [(40, 128), (33, 131), (4097,), (19,)]
both_optimizers = pytest.mark.parametrize("name", OPTIMIZERS)


def build(name, params, **options):
    return OPTIMIZERS[name](params, **{"state_dtype": I8} | options)


def tensors_of(optimizer):
    return [
        {key: value.clone() for key, value in optimizer.state[param].items() if torch.is_tensor(value)}
        for group in optimizer.param_groups
        for param in group["params"]
    ]


def saved_and_loaded(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True), file.tell()


def error_of(ours, theirs, start):
    """Relative to the distance that `theirs` has gone from `start`."""
    ours, theirs, start = (each.detach().cpu().double() for each in (ours, theirs, start))
    return float((ours - theirs).norm() / (theirs - start).norm())


@pytest.mark.parametrize(
    ("name", "dtype", "kahan_sum", "most"),
    [
        ("stableadamw", F32, None, 6.1),
        ("stableadamw", BF16, None, 5.1),
        ("stableadamw", BF16, False, 4.1),
        ("lars", BF16, None, 4.1),
        ("lars", BF16, False, 3.1),
    ],
)
def test_bytes_in_memory_and_on_disk(name, dtype, kahan_sum, most):
    params = parameters([(512, 512), (700, 129), (50_000, 3), (100_003,), (64, 32, 3, 3), (512,)], dtype)
    train(optimizer := build(name, params, kahan_sum=kahan_sum), range(1))
    count, weights = sum(param.numel() for param in params), sum(param.nbytes for param in params)
    state = sum(value.nbytes for own in tensors_of(optimizer) for value in own.values())
    assert weights + state <= weights + saved_and_loaded(optimizer.state_dict())[1] <= most * count
    assert {value.dtype for value in tensors_of(optimizer)[-1].values()} == {dtype}


@pytest.mark.many_steps
@pytest.mark.parametrize("present", [1, 0.01])
def test_three_thousand_steps_against_float64(present, backend, device, request):
    if backend == "torch" and not request.config.getoption("--slow"):
        pytest.skip("the probe holds it to the fused back ends; pass --slow")
    generator, size, lr = torch.Generator().manual_seed(0), 4096, 1e-3
    scales = 10 ** (0.5 * torch.randn(size, generator=generator))
    drift = 0.1 * torch.randn(size, generator=generator)
    ours, theirs = torch.zeros(size, device=device), torch.zeros(size, dtype=torch.float64)
    options = {"lr": lr, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0}
    optimizer = StableAdamW([ours], update_clipping=False, state_dtype=I8, backend=backend, **options)
    reference, largest = torch.optim.AdamW([theirs], **options), 0
    for step in range(3000):
        grad = scales * (drift + torch.randn(size, generator=generator)) * (1 if step < 1500 else 0.1)
        grad *= torch.rand(size, generator=generator) < present
        ours.grad, theirs.grad, before = grad.to(device), grad.double(), ours.clone()
        optimizer.step()
        reference.step()
        largest = max(largest, float((ours - before).abs().max()))
    error = error_of(ours, theirs, torch.zeros(size))
    assert optimizer.state[ours]["exp_avg"].dtype is I8
    assert largest <= 5 * lr and error <= 0.12


def laid_out(layout, device):
    weight = parameters([(24, 21, 3, 3)], device=device)[0].detach()
    if layout == "strided":
        return torch.zeros(24, 21, 3, 6, device=device)[..., ::2].copy_(weight)
    if layout == "transposed":
        return weight.transpose(0, 1).contiguous().transpose(0, 1)
    return weight.contiguous(memory_format=getattr(torch, layout))


@both_optimizers
@pytest.mark.parametrize("layout", ["contiguous_format", "channels_last", "transposed", "strided"])
def test_any_layout_follows_float32_state_with_exact_norms(name, layout, backend, device):
    ours, theirs = laid_out(layout, device), laid_out("contiguous_format", "cpu")
    optimizers = build(name, [ours], backend=backend), OPTIMIZERS[name]([theirs])
    for step in range(4, 8):
        give_gradients([ours], step)
        theirs.grad = ours.grad.cpu().contiguous().clone()
        for optimizer in optimizers:
            optimizer.step()
        assert_same(ours.grad, theirs.grad)
        assert float(optimizers[0].grad_norms["l2_norm"]) == pytest.approx(float(theirs.grad.double().norm()))
    assert 0 < error_of(ours, theirs, laid_out(layout, "cpu")) < 0.03


@pytest.mark.many_steps
@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_the_compensation_keeps_updates_far_below_a_weights_spacing(dtype, backend, device):
    weight = torch.linspace(0.5, 2, 4096, device=device).to(dtype)
    start, weight.grad = weight.double(), torch.ones_like(weight)
    optimizer = build("lars", [weight], lr=2e-5, momentum=0, weight_decay=0, backend=backend)
    for _ in range(500):
        optimizer.step()
    assert optimizer.state[weight]["kahan_comp"].dtype is I8
    # Stochastic rounding of the weights alone would leave many of them several spacings away.
    assert ((weight - (start - 0.01)).abs() <= 0.7 * torch.finfo(dtype).eps * start).all()


@both_optimizers
@pytest.mark.parametrize("value", [0.0, 1e-42, 1e-30, 1e-19, 1e15, 1.8e19])
def test_extreme_gradients_give_bounded_steps(name, value, backend, device):
    ours, theirs = (parameters([(4100,)], device=each)[0] for each in (device, "cpu"))
    options = {"eps": 0.0} if name == "stableadamw" else {}
    optimizers = build(name, [ours], backend=backend, **options), OPTIMIZERS[name]([theirs], **options)
    for step in range(3):
        for param, optimizer in zip((ours, theirs), optimizers, strict=True):
            param.grad = torch.zeros_like(param)
            param.grad[7 if value > 1 else slice(None, None, 2)] = value * (step < 2)
            optimizer.step()
    start = parameters([(4100,)])[0]
    assert optimizers[0].skipped_tensors == 0
    assert all(each.isfinite().all() for each in tensors_of(optimizers[0])[0].values())
    assert (ours.cpu() - start).abs().max() <= 1.1 * (theirs - start).abs().max()
    if value == 0 or value > 1:
        assert error_of(ours, theirs, start) < 0.05


@both_optimizers
@pytest.mark.parametrize("value", [math.nan, math.inf, 1e30])
def test_a_bad_gradient_is_skipped(name, value, backend, device):
    params = parameters([(33, 131)], BF16, device)
    train(optimizer := build(name, params, backend=backend), range(1))
    before = params[0].clone(), tensors_of(optimizer)
    params[0].grad[-1, -1] = value
    with pytest.warns(UserWarning, match="skip"):
        optimizer.step()
        assert optimizer.skipped_tensors == 1
    assert_same((params[0], tensors_of(optimizer)), before)


@both_optimizers
def test_no_result_depends_on_threads_or_on_the_rest_of_the_batch(name):
    results, threads = [], torch.get_num_threads()
    for count in (1, 2):
        params = parameters([(300, 257), *SHAPES], BF16)
        optimizer = build(name, params)
        torch.set_num_threads(count)
        try:
            for step in range(3):
                give_gradients(params, step)
                for param in params if count == 1 else [None]:
                    optimizer.step(param=param)
        finally:
            torch.set_num_threads(threads)
        results.append((params, tensors_of(optimizer)))
    assert_same(*results)


@both_optimizers
def test_release_is_exact(name):
    results = []
    for release in (False, True):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(70, 90), torch.nn.Tanh(), torch.nn.Linear(90, 70))
        optimizer = build(name, model.parameters())
        if release:
            register_gradient_release(model, optimizer)
        for _ in range(3):
            model(torch.randn(4, 70)).square().mean().backward()
            assert (model[0].weight.grad is None) == release
            optimizer.step()
            optimizer.zero_grad()
        results.append((model.state_dict(), tensors_of(optimizer)))
    assert_same(*results)


@pytest.mark.parametrize("shape", [(2048, 2048), (2**22 + 5,)])
def test_the_torch_back_end_works_in_pieces_and_agrees_with_numba(shape):
    results = []
    for backend in ("numba", "torch"):
        params = parameters([shape], BF16)
        train(optimizer := build("stableadamw", params, backend=backend), range(1))
        with profile(profile_memory=True) as record:
            optimizer.step()
        assert max(event.self_cpu_memory_usage for event in record.events()) <= params[0].nbytes / 4
        results.append(tensors_of(optimizer)[0])
    for key in ("exp_avg", "exp_avg_sq"):
        assert (results[0][key] != results[1][key]).float().mean() < 1e-3


@both_optimizers
def test_a_checkpoint_resumes_bit_for_bit(name, backend, device):
    params = parameters(SHAPES, BF16, device)
    train(first := build(name, params, backend=backend), range(2))
    saved, _ = saved_and_loaded(first.state_dict())
    second = OPTIMIZERS[name](copy.deepcopy(params), backend=backend)
    second.load_state_dict(saved)
    assert saved["format_version"] == saved["param_groups"][0]["format_version"] == 2
    assert_same(train(second, [2]), train(first, [2]))
    assert_same(tensors_of(second), tensors_of(first))


def test_one_group_can_have_it_and_state_without_codes_keeps_format_1():
    large, small = parameters([(64, 64), (19,)])
    optimizer = StableAdamW([{"params": [small], "state_dtype": "int8"}, {"params": [large]}], 0.1)
    train(optimizer, range(1))
    assert optimizer.state_dict()["format_version"] == 1
    optimizer.add_param_group({"params": parameters([(64, 64)]), "state_dtype": "int8"})
    train(optimizer, range(1))
    assert [own["exp_avg"].dtype for own in tensors_of(optimizer)] == [F32, F32, I8]
    assert optimizer.state_dict()["format_version"] == 2


@both_optimizers
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_a_run_continues_in_8_bits_and_back(name, dtype):
    ours, theirs = (OPTIMIZERS[name](parameters(SHAPES, dtype)) for _ in range(2))
    for steps, state_dtype in ((range(3), None), (range(7, 9), I8), (range(9, 11), None)):
        ours.param_groups[0]["state_dtype"] = state_dtype
        results = train(ours, steps), train(theirs, steps)
        assert any(value.dtype is I8 for value in tensors_of(ours)[0].values()) == (state_dtype is I8)
    for one, other, start in zip(*results, parameters(SHAPES, dtype), strict=True):
        assert error_of(one, other, start) < 0.05
    assert [own.keys() for own in ours.state.values()] == [own.keys() for own in theirs.state.values()]


def test_torchs_adamw_continues_in_8_bits():
    train(theirs := torch.optim.AdamW(params := parameters(SHAPES), 0.02), range(3))
    start = copy.deepcopy(params)
    ours = StableAdamW(copy.deepcopy(params), 1.0, update_clipping=False, state_dtype=I8)
    ours.load_state_dict(theirs.state_dict())
    assert tensors_of(ours)[0]["exp_avg_sq"].dtype is I8
    for each in zip(train(ours, [4, 5]), train(theirs, [4, 5]), start, strict=True):
        assert error_of(*each) < 0.05


@both_optimizers
@pytest.mark.parametrize("how", ["load", "in place"])
def test_state_follows_a_change_of_layout(name, how):
    def step(optimizer, weight):
        # Scales that differ by channel show a scale that is applied to the wrong elements.
        weight.grad = torch.empty_like(weight).copy_(weight.sin() * torch.logspace(0, 1, 21)[:, None, None])
        optimizer.step()

    theirs, ours = laid_out("channels_last", "cpu"), laid_out("channels_last", "cpu")
    reference, optimizer = build(name, [theirs]), build(name, [ours])
    step(reference, theirs)
    step(optimizer, ours)
    start, ours.data = theirs.clone(), ours.contiguous()
    if how == "load":
        (optimizer := build(name, [ours])).load_state_dict(reference.state_dict())
    step(reference, theirs)
    step(optimizer, ours)
    assert error_of(ours, theirs, start) < 0.05


DAMAGE = {
    "short codes": (lambda own: own.update(exp_avg=own["exp_avg"][:-1]), "needs shape"),
    "short scales": (lambda own: own.update(exp_avg_scale=own["exp_avg_scale"][:-1]), "needs shape"),
    "turned scales": (lambda own: own.update(exp_avg_sq_scale=own["exp_avg_sq_scale"].T), "needs shape"),
    "no scales": (lambda own: own.pop("exp_avg_scale"), "exp_avg_scale.* is None"),
    "no cuts": (lambda own: own.pop("blocks"), "'blocks' = None"),
    "other cuts": (lambda own: own.update(blocks=(127, 127, 1, (0, 1))), "does not fit"),
    "cast codes": (lambda own: own.update(exp_avg=own["exp_avg"].float()), "float32 codes"),
    "NaN scale": (lambda own: own["exp_avg_scale"].fill_(math.nan), "NaN"),
    "negative scale": (lambda own: own["exp_avg_sq_scale"].neg_(), "negative"),
    "short compensation": (lambda own: own.update(kahan_comp=own["kahan_comp"][1:]), "needs shape"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_state_is_refused_before_anything_changes(damage):
    edit, message = DAMAGE[damage]
    train(optimizer := build("stableadamw", parameters(SHAPES[::-1], BF16)), range(1))
    saved = copy.deepcopy(optimizer.state_dict())
    saved["param_groups"][0]["lr"] = 7.0
    edit(saved["state"][3])
    train(optimizer, [1])
    before = tensors_of(optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_same(tensors_of(optimizer), before)
    assert optimizer.param_groups[0]["lr"] == 0.02


def test_scales_of_the_wrong_size_never_reach_a_kernel():
    params = train(optimizer := build("stableadamw", parameters(SHAPES)), range(1))
    optimizer.state[params[1]]["exp_avg_scale"] = torch.zeros(1, 1, dtype=BF16)
    before = copy.deepcopy(params)
    with pytest.raises(ValueError, match="exp_avg_scale"):
        optimizer.step()
    assert_same(params, before)


def test_codes_that_torchs_checkpointer_has_read_into_floats_are_refused(tmp_path):
    from torch.distributed import checkpoint

    coded, plain = (build("lars", parameters(SHAPES), state_dtype=each) for each in (I8, None))
    for optimizer in (coded, plain):
        train(optimizer, range(1))
    room = copy.deepcopy(plain.state_dict())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that there is one process
        checkpoint.save(coded.state_dict(), checkpoint_id=tmp_path)
        checkpoint.load(room, checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match="saved in 8 bits"):
        plain.load_state_dict(room)
