"""Checksums of live tensors, against xxhash itself."""

import random
import sys

import pytest
import torch
from xxhash import xxh3_64_intdigest

from ckpt_service import CheckpointError, load
from ckpt_service.format import Role
from ckpt_service.state.pieces import Agreement, Changes, Description
from ckpt_service.state.values.lifted import bound_shard
from ckpt_service.transfer.gpu.kernels import kernels_for
from ckpt_service.transfer.save.boundary import Boundary
from ckpt_service.transfer.save.geometry import Geometry
from tests.support.local import Checkpointer

FLOATS = sorted(
    {one for one in vars(torch).values() if isinstance(one, torch.dtype) and (one.is_floating_point or one.is_complex)}
    - {torch.float4_e2m1fn_x2},
    key=str,
)


def boundary_of(tensors, block_bytes, changes=Changes.IN_STEP, check_finite=True):
    description = Description(1)
    for number, tensor in enumerate(tensors):
        description.add(("data", str(number)), Role.BOUND, bound_shard(tensor), Agreement.OWN, changes)
    return Boundary(description, Geometry(description, block_bytes), check_finite)


def hashed(tensors, block_bytes, changes=Changes.IN_STEP, check_finite=True):
    boundary = boundary_of(tensors, block_bytes, changes, check_finite)
    return boundary.geometry.blocks, boundary.checksums


@pytest.mark.parametrize("block_bytes", [256, 256 << 10])
def test_any_address_size_and_strides_give_the_checksums_of_the_format(device, block_bytes):
    rng, scale = random.Random(0), 1 if block_bytes == 256 else 500
    memory = torch.randint(256, (12_000 * scale,), dtype=torch.uint8, device=device)
    sizes = [*range(40), 1023, 1024, 1025, 2048, *(rng.randrange(9000 * scale) for _ in range(20))]
    tensors = [memory[(start := rng.randrange(1000)) : start + size] for size in sizes]
    tensors += [memory[:size] for size in (8191, 8192, 8193, 9216, 9217, 17 << 10, 1 << 20)]  # aligned
    words = memory.view(torch.int16).view(-1, 30, 20)
    tensors += [words.permute(2, 0, 1), words[:, 1:, ::3], memory[3:4].expand(5000), memory.view(torch.complex128)[::2]]
    tensors += [torch.arange(5), words.transpose(0, 1).expand(4, -1, -1, -1)]
    contents = [tensor.cpu().clone(memory_format=torch.contiguous_format).numpy().tobytes() for tensor in tensors]
    blocks = [data[at : at + block_bytes] for data in contents for at in range(0, len(data), block_bytes)]
    expected = [xxh3_64_intdigest(block + bytes(-len(block) % 1024)) for block in blocks]
    assert hashed(tensors, block_bytes)[1].tolist() == expected
    assert hashed(tensors, block_bytes, check_finite=False)[1].tolist() == expected
    assert hashed(tensors, block_bytes, Changes.UNKNOWN)[1].tolist() == expected, "the small ones are cloned first"
    assert bool(kernels_for(memory.device)) == (device == "cuda")


def not_finite_by_torch(tensor):
    tensor = tensor.cpu()
    return not (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double().isfinite().all()


@pytest.mark.sweep(
    "cpu-in place-torch.bfloat16",
    "cpu-in place-torch.complex64",
    "cpu-in place-torch.float16",
    "cpu-in place-torch.float32",
    "cpu-in place-torch.float8_e4m3fn",
    "cpu-cloned-torch.float64",
)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("changes", [Changes.IN_STEP, Changes.UNKNOWN], ids=["in place", "cloned"])
def test_nan_and_infinities_are_told_from_all_other_numbers_as_torch_tells_them(device, dtype, changes):
    """Each tensor is one number, with each value of the top byte, and the extremes of the others."""
    size = dtype.itemsize // (2 if dtype.is_complex else 1)
    seconds = (0, 0x7F, 0x80, 0xE0, 0xEF, 0xF0, 0xFF)
    lanes = {bytes([rest] * 6 + [second, top])[-size:] for top in range(256) for second in seconds for rest in (0, 255)}
    padded = [lane.rjust(dtype.itemsize, b"\0") for lane in sorted(lanes)]
    numbers = torch.frombuffer(bytearray(b"".join(padded)), dtype=torch.uint8)
    expected = [at for at, one in enumerate(numbers.view(dtype).split(1)) if not_finite_by_torch(one)]
    assert 0 < len(expected) < len(padded) / 10
    assert boundary_of(numbers.to(device).view(dtype).split(1), 1024, changes).not_finite == expected


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fnuz, torch.bfloat16, torch.float32, torch.complex128], ids=str)
def test_one_nan_is_found_at_any_place_and_address_and_none_beside_a_tensor(device, dtype):
    rng, tensors, expected = random.Random(0), [], []
    for number in range(150):
        start, count = rng.randrange(1, 9), rng.choice([1, 7, 128, 1025, 5000, 70_001])
        memory = torch.full((start + count + 9,), torch.nan)
        memory[start : start + count] = -1.5
        if number % 3:
            memory[start + rng.choice([0, count - 1, rng.randrange(count)])] = torch.nan
            expected.append(number)
        tensors.append(memory.to(dtype).to(device)[start : start + count])
    assert boundary_of(tensors, 16 << 10).not_finite == expected
    assert boundary_of(tensors, 16 << 10, check_finite=False).not_finite == []


def test_only_the_floats_that_a_strided_tensor_shows_count(device):
    grid = torch.ones(300, 400, device=device)
    grid[150, 201] = -torch.inf
    tensors = [
        grid[:, ::2],
        grid[:, 1::2],
        grid.T,
        grid.view(torch.int32),
        torch.full((9,), -1, device=device),
        grid[:0],
    ]
    assert boundary_of(tensors, 1024).not_finite == [1, 2]


def test_a_digest_tells_the_order_of_blocks_and_the_number_of_zeros():
    halves = torch.arange(64), torch.arange(64, 128)
    tensors = [torch.cat(halves), torch.cat(halves[::-1]), torch.zeros(1), torch.zeros(2), torch.zeros(0)]
    blocks, checksums = hashed([*tensors, torch.arange(128)], 512)
    *different, again = blocks.digests(checksums).tolist()
    assert len(set(different)) == 5 and again == different[0]


@pytest.mark.gpu
def test_a_tensor_whose_storage_was_freed_is_refused_and_the_gpu_goes_on():
    view = torch.ones(1000, device="cuda")[10:]
    view.untyped_storage().resize_(0)
    with pytest.raises(CheckpointError, match="has been freed"):
        hashed([view], 1024)
    assert torch.ones(3, device="cuda").sum() == 3


@pytest.mark.gpu
def test_without_the_kernel_it_says_so_once_and_still_checks_every_byte(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "ckpt_service.transfer.gpu.triton_kernels", None)
    monkeypatch.delattr("ckpt_service.transfer.gpu.triton_kernels", raising=False)
    kernels_for.cache_clear()
    model = torch.nn.Linear(4000, 4000).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    try:
        with Checkpointer(tmp_path, {"model": model, "optimizer": optimizer}) as ckpt:
            assert torch.equal(load(ckpt.save(1).wait().path)["model"]["weight"], model.weight.cpu())
            optimizer.step()
            with ckpt._rank.session.keeper.undisturbed():
                save = ckpt.save(2)
                model.weight.data[-1, -1] += 1
                torch.cuda.synchronize()
            with pytest.raises(CheckpointError, match=r"model\.weight changed outside"):
                save.wait()
    finally:
        kernels_for.cache_clear()
    assert sum("cannot be built" in message for message in caplog.messages) == 1
