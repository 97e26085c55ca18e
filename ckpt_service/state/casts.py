"""Casts that would change a number into an infinity, or wrap it round."""

import math

import torch
from torch import Tensor

from ckpt_service.errors import MismatchError
from ckpt_service.format import Name, format_name
from ckpt_service.state.pieces import dtype_name


def narrows(saved: torch.dtype, live: torch.dtype) -> bool:
    """Whether `live` lacks much of the range of `saved`. Bfloat16 lacks only the very ends of float32's."""
    (saved_low, saved_high) = _range_of(saved)
    (low, high) = _range_of(live)
    return saved_low < 1.01 * low or saved_high > 1.01 * high


def require_fit(name: Name, values: Tensor, dtype: torch.dtype) -> None:
    """Raise if a finite one of `values` lies outside the range of `dtype`."""
    low, high = _range_of(dtype)
    own_low, own_high = _range_of(values.dtype)
    if not values.numel() or (low <= own_low and own_high <= high):
        return
    if values.is_complex():
        numbers = torch.view_as_real(values)
    else:
        numbers = values
    if numbers.dtype.itemsize == 1 or not numbers.dtype.is_signed:  # torch reduces few of these
        numbers = numbers.double()
    least, most = (one.item() for one in torch.aminmax(numbers))
    if not (low <= least and most <= high):
        least, most = (one.item() for one in torch.aminmax(numbers.nan_to_num(0, 0, 0)))
    if least < low or most > high:
        worst = least if least < low else most
        raise MismatchError(
            f"{format_name(name)} cannot be cast from {dtype_name(values.dtype)} to {dtype_name(dtype)}: "
            f"{worst:g} would overflow. Give it a dtype that has the range"
        )


def _range_of(dtype: torch.dtype) -> tuple[float, float]:
    """Give the lowest and the highest number that a cast to `dtype` keeps, apart from rounding."""
    if dtype is torch.bool:
        return 0, 1
    if not (dtype.is_floating_point or dtype.is_complex):
        return torch.iinfo(dtype).min, torch.iinfo(dtype).max
    info = torch.finfo(dtype)
    if info.bits == 64:
        return info.min, info.max
    half_step = 2.0 ** math.floor(math.log2(info.max)) * info.eps / 2
    limit = math.nextafter(info.max + half_step, 0)
    return -limit, limit
