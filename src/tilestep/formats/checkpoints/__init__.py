"""Reading one projection as a published checkpoint stores it. It has N outputs and K inputs."""

from collections.abc import Callable, Sequence

import torch

from tilestep._core.checks import FLOATS
from tilestep.formats.checkpoints import eight_bit, fp4, packed
from tilestep.formats.checkpoints.arguments import PREFIX_EXAMPLES, check_named_tensors, checked_prefix
from tilestep.formats.checkpoints.common_format import common_format, converted
from tilestep.formats.checkpoints.stored import Loaded, Stored
from tilestep.formats.dense import Dense
from tilestep.formats.inputs import E4M3
from tilestep.formats.schemes import UNQUANTIZED, Quantization, Scheme

__all__ = ["Loaded", "Stored", "check_named_tensors", "checked_prefix", "common_format", "converted", "read_projection"]

_Reader = Callable[[Stored, Scheme], Loaded]


def read_projection(stored: Stored, quantization: Quantization, module: str | None) -> Loaded:
    """By the scheme that the config gives `module`, its full name. With no name, by whichever schemes fit the tensors.

    Plain floats are read as they are, since a checkpoint may leave a module in bf16 without saying so.
    """
    schemes = quantization.schemes() if module is None else [quantization.scheme_of(module)]
    served = [scheme for scheme in schemes if not scheme.refusal]
    if not served:
        schemes[0].require_served()
    if "weight" in stored and stored.tensors["weight"].dtype in FLOATS:
        weight = stored.take("weight", FLOATS, ("outputs", "inputs"))
        stored.require_all_read(Dense())
        return Loaded(Dense(), (weight,), weight.shape[1])
    if quantized := [scheme for scheme in served if scheme != UNQUANTIZED]:
        return _read_by_any(stored, quantized, [scheme.refusal for scheme in schemes if scheme.refusal])
    for scheme in schemes:
        scheme.require_served()
    raise ValueError(
        f"{stored.prefix[:-1]} is stored quantised, but quantization_config leaves {module or 'every module'} in floats"
        + "; check that prefix is the module's name in the checkpoint" * (module is not None)
    )


def _read_by_any(stored: Stored, schemes: Sequence[Scheme], refusals: Sequence[str]) -> Loaded:
    """The schemes that fit the tensors must agree on what they mean."""
    readings, errors = [], []
    for scheme in schemes:
        try:
            readings.append(_read(stored.unread(), scheme))
        except (TypeError, ValueError) as error:
            errors.append(error)
    reasons = list(dict.fromkeys([*map(str, errors), *refusals]))
    if not readings and len(reasons) == 1:
        raise errors[0]
    if not readings:
        raise ValueError(
            f"{stored.prefix[:-1]} fits none of the config's schemes, and prefix would say which it has: "
            + ". ".join(reasons[:4])
        )
    first = min(readings, key=lambda reading: len(reading.parts))
    for other in readings:
        if other is not first and not _mean_the_same(first, other, stored.fused):
            raise ValueError(
                f"quantization_config has rules for each module, by which {stored.prefix[:-1]} could be "
                f"{first.format.key} or {other.format.key}; pass prefix, the module's full name in the checkpoint, "
                f"such as {PREFIX_EXAMPLES}"
            )
    return first


def _mean_the_same(one: Loaded, other: Loaded, fused: bool) -> bool:
    format = common_format(one.format, other.format)
    if format is None or one.format.inputs != other.format.inputs or one.k != other.k:
        return False
    pairs = zip(converted(one, format, fused).parts, converted(other, format, fused).parts, strict=True)
    return all(a is b or torch.equal(*(t.contiguous().view(torch.uint8) for t in (a, b))) for a, b in pairs)


def _read(stored: Stored, scheme: Scheme) -> Loaded:
    reader, codes = _reader(stored, scheme)
    if scheme.codes not in (None, codes) and not (codes == "mxfp4" and scheme.may_be_mxfp4):
        raise ValueError(f"{stored.prefix[:-1]} is stored as {codes}, but quantization_config gives it {scheme.codes}")
    loaded = reader(stored, scheme)
    stored.require_all_read(loaded.format)
    loaded.format.check_scales(stored.prefix[:-1], loaded.parts[1])
    return loaded


def _reader(stored: Stored, scheme: Scheme) -> tuple[_Reader, str]:
    """From the tensors' names and dtypes: what reads them, and which codes they hold."""
    integers = "int8" if scheme.codes == "int8" else "int4"
    if "qweight" in stored:
        return packed.read_gptq_or_awq, integers
    if "blocks" in stored:
        return fp4.read_mxfp4, "mxfp4"
    name = stored.spelling("weight", "weight_packed")
    dtypes = (*FLOATS, E4M3, torch.int32, *fp4.BYTES) if name == "weight" else (torch.int32, torch.uint8)
    dtype = stored.unread().take(name, dtypes, ("rows", "columns")).dtype
    if dtype == torch.int32:
        return (packed.read_compressed, integers) if name == "weight_packed" else (packed.read_quark_int4, "int4")
    if dtype == E4M3:
        return eight_bit.read_fp8, "fp8"
    if dtype == torch.int8 and scheme.codes == "int4" and "weight_scale_inv" in stored:
        return packed.read_signed_int4, "int4"
    # DeepSeek holds its pairs of e2m1 in int8, with scales under names that no writer of int8 uses.
    deepseek = "scale" in stored or "weight_scale_inv" in stored or scheme.may_be_mxfp4 or scheme.codes == "mxfp4"
    scales = stored.tensors.get("weight_scale")
    if dtype == torch.int8 and not deepseek and (scales is None or scales.dtype in FLOATS):
        return eight_bit.read_int8, "int8"
    nvfp4 = scheme.codes == "nvfp4" if scales is None else scales.dtype == E4M3
    return (fp4.read_nvfp4, "nvfp4") if nvfp4 else (fp4.read_mxfp4, "mxfp4")
