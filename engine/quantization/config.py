"""Reads each quantizer's own form of `quantization_config`, and refuses what is not implemented."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from ...common.checkpoint import Checkpoint
from ..hf_config import HFConfig
from .scheme import QuantConfig, Rule, Scheme

OWN_QUANT_FILE = "hf_quant_config.json"

_LAYERS = (re.compile(r"model\.layers\."),)
_LINEAR = (*_LAYERS, re.compile("lm_head$"))
_MODULE_CLASSES = {"Linear": _LINEAR, "Embedding": (re.compile(r"model\.embed_tokens"),)}
_FP8, _MXFP4, _NVFP4 = Scheme("fp8", 8, None), Scheme("mxfp4", 4, 32), Scheme("nvfp4", 4, 16)
_MODELOPT = {
    "FP8": _FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": _FP8,
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
}
_COMPRESSED_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
)


def read_quant_config(checkpoint: Checkpoint) -> QuantConfig:
    """Raises StartupError, naming the format, for one that is not read. It needs no weights."""
    model = HFConfig(checkpoint.config, checkpoint.name).merged()
    if model.get("quantization"):
        _refuse(model, "MLX")
    key = "quantization_config" if model.get("quantization_config") else "compression_config"
    config = model.section(key)
    if not config.values:  # ModelOpt once wrote only a file of its own
        own = HFConfig(checkpoint.read_json(OWN_QUANT_FILE), checkpoint.name)
        return _modelopt(own) if own.values else QuantConfig()
    is_modelopt = config.get("quant_algo") or config.get("quantization")
    method = str(config.get("quant_method", "modelopt" if is_modelopt else "no quant_method"))
    if method not in _READERS or (method == "mxfp4" and model.get("model_type") != "gpt_oss"):
        _refuse(config, method)
    return _READERS[method](config)


def _fp8(config: HFConfig) -> QuantConfig:
    for key, known in (("fmt", ("e4m3", "float8_e4m3fn")), ("expert_dtype", ("fp8",))):
        if (kind := config.get(key) or known[0]) not in known:
            config.unsupported(f"FP8 in the format {kind} ({key})")
    scheme = _FP8
    if config.get("weight_block_size") is not None:
        rows, columns = _block(config, "weight_block_size")
        scheme = Scheme("fp8", 8, columns, rows)
    skipped = _skipped(config, "modules_to_not_convert", "ignored_layers")
    return QuantConfig((skipped, Rule(scheme, _LAYERS)))


def _mxfp4(config: HFConfig) -> QuantConfig:
    experts = Rule(_MXFP4, (re.compile(r".*\.experts\."),))
    return QuantConfig((_skipped(config, "modules_to_not_convert"), experts))


def _awq(config: HFConfig) -> QuantConfig:
    for key in ("version", "format"):
        if (version := str(config.get(key, "gemm")).lower()) != "gemm":
            _refuse(config, f"AWQ with the {key} {version}")
    if config.get("backend") == "llm-awq":
        _refuse(config, "AWQ in llm-awq's layout")
    if (bits := config.count("bits", config.get("w_bit", 4))) != 4:
        _refuse(config, f"{bits}-bit AWQ")
    group = _group(config, config.get("q_group_size", 128))
    scheme = Scheme("awq", 4, group, symmetric=not config.flag("zero_point", True))
    return QuantConfig((_skipped(config, "modules_to_not_convert"), Rule(scheme, _LAYERS)))


def _gptq(config: HFConfig) -> QuantConfig:
    rules, dynamic = [_skipped(config, "modules_to_not_convert")], config.section("dynamic")
    for key in dynamic.values:
        own = HFConfig(config.values | dynamic.section(key).values, config.model)
        pattern = _pattern(config, key.removeprefix("-:").removeprefix("+:"))
        rules.append(Rule(None if key.startswith("-:") else _gptq_scheme(own), (pattern,)))
    modules: tuple[re.Pattern[str], ...] = _LINEAR if config.flag("lm_head") else _LAYERS
    if steps := config.sequence("modules_in_block_to_quantize"):
        listed = (name for step in steps for name in (step if isinstance(step, list) else [step]))
        modules = (*_containing(listed), *modules[1:])
    return QuantConfig((*rules, Rule(_gptq_scheme(config), modules)))


def _gptq_scheme(config: HFConfig) -> Scheme:
    layout = str(config.get("checkpoint_format", config.get("format", "gptq"))).lower()
    if layout not in ("gptq", "gptq_v2") or config.get("is_marlin_format"):
        _refuse(config, f"GPTQ in the format {'marlin' if layout == 'gptq' else layout}")
    for key, usual in (("pack_dtype", "int32"), ("adapter", None), ("rotation", None)):
        if (config.get(key) or usual) != usual:
            _refuse(config, f"GPTQ with the {key} {config.get(key)}")
    if (bits := config.count("bits")) not in (4, 8):
        _refuse(config, f"{bits}-bit GPTQ")
    return Scheme(
        "gptq" if layout == "gptq" else "gptq_v2",
        bits,
        _group(config, 128),
        symmetric=config.flag("sym", True),
        act_order=config.flag("desc_act") and not config.flag("static_groups"),
    )


def _compressed_tensors(config: HFConfig) -> QuantConfig:
    # Sparse weights that are stored densely are just weights.
    if (sparsity := config.section("sparsity_config").get("format", "dense")) != "dense":
        _refuse(config, f"compressed-tensors with {sparsity} sparsity")
    if config.section("transform_config").get("config_groups"):
        _refuse(config, "compressed-tensors with transforms, such as Hadamard rotations")
    by_name, by_class, groups = [], [], config.section("config_groups")
    for group in map(groups.section, groups.values):
        if not group.get("weights"):  # only activations are quantized
            continue
        if (layout := group.get("format", config.get("format"))) not in _COMPRESSED_FORMATS:
            _refuse(config, f"compressed-tensors in the format {layout}")
        scheme, targets = _compressed_scheme(group.section("weights")), group.sequence("targets")
        by_name.append(_targeted(config, scheme, targets))
        by_class += [Rule(scheme, _MODULE_CLASSES[t]) for t in _MODULE_CLASSES if t in targets]
    exact = [rule._replace(patterns=()) for rule in by_name]
    rules = _targeted(config, None, config.sequence("ignore")), *exact, *by_name, *by_class
    return QuantConfig(rules, _is_fp8(config.get("kv_cache_scheme")))


def _compressed_scheme(weights: HFConfig) -> Scheme:
    kind, bits = str(weights.get("type", "int")).lower(), weights.count("num_bits", 8)
    rows, group, symmetric = 1, _group(weights, -1), weights.flag("symmetric", True)
    strategy = weights.get("strategy", "group" if group else "channel")
    if strategy == "block":
        rows, group = _block(weights, "block_structure")
    elif strategy in ("tensor", "channel"):
        group = None
    elif strategy not in ("group", "tensor_group"):
        _refuse(weights, f"compressed-tensors with the strategy {strategy}")
    elif group is None:
        weights.invalid(f"the strategy {strategy} needs a group_size")
    if kind == "int" and bits in (4, 8) and strategy != "tensor_group":
        act_order = weights.get("actorder") in (True, "group", "dynamic")
        return Scheme("compressed-int", bits, group, rows, symmetric, act_order)
    if kind == "float" and symmetric and weights.get("actorder") not in (True, "group", "dynamic"):
        if bits == 8 and strategy != "tensor_group":
            return Scheme("fp8", 8, group, rows)
        if (bits, strategy, group) in ((4, "tensor_group", 16), (4, "group", 32)):
            return _NVFP4 if group == 16 else _MXFP4
    _refuse(weights, f"compressed-tensors with {bits}-bit {kind} weights by {strategy}")


def _modelopt(config: HFConfig) -> QuantConfig:
    config = config.section("quantization") if config.get("quantization") else config

    def scheme(own: HFConfig) -> Scheme:
        if (algorithm := str(own.get("quant_algo"))) not in _MODELOPT:
            _refuse(own, f"ModelOpt's {algorithm}")
        if _MODELOPT[algorithm] == _NVFP4 and (group := own.count("group_size", 16)) != 16:
            _refuse(own, f"NVFP4 in groups of {group}")
        return _MODELOPT[algorithm]

    rules = [_skipped(config, "exclude_modules", "ignore")]
    if config.get("quant_algo") == "MIXED_PRECISION":
        layers = config.section("quantized_layers")
        schemes = {name: scheme(layers.section(name)) for name in layers.values}
        for each in dict.fromkeys(schemes.values()):
            names = frozenset(name for name in schemes if schemes[name] == each)
            blocks = (name for name in names if name.endswith(".experts"))
            rules.append(Rule(each, _containing(blocks), names))
    elif config.get("quant_algo"):  # without one, only KV is quantized
        rules.append(Rule(scheme(config), _LINEAR))
    kv_scheme = config.get("kv_cache_quant_algo", config.get("kv_cache_scheme"))
    return QuantConfig(tuple(rules), _is_fp8(kv_scheme))


_READERS: dict[str, Callable[[HFConfig], QuantConfig]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "mxfp4": _mxfp4,
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "modelopt_fp4": _modelopt,
}


def _refuse(config: HFConfig, named: str) -> NoReturn:
    config.unsupported(f"a quantized checkpoint ({named})")


def _is_fp8(kv_scheme: Any) -> bool:
    if isinstance(kv_scheme, dict):
        return (kv_scheme.get("type"), kv_scheme.get("num_bits", 8)) == ("float", 8)
    return kv_scheme in (None, "FP8")


def _group(config: HFConfig, default: int) -> int | None:
    if (size := config.count("group_size", default, least=-1)) == 0:
        config.invalid("group_size must be positive, or -1 for whole rows")
    return None if size == -1 else size


def _block(config: HFConfig, key: str) -> tuple[int, int]:
    size = config.get(key)
    if not isinstance(size, list) or [type(n) is int and n > 0 for n in size] != [True, True]:
        config.invalid(f"{key} must be two positive integers, not {size!r}")
    return size[0], size[1]


def _skipped(config: HFConfig, *keys: str) -> Rule:
    return Rule(None, _containing(name for key in keys for name in config.sequence(key)))


def _containing(names: Iterable[object]) -> tuple[re.Pattern[str], ...]:
    """Matches modules that have one of these among their dotted parts. `*` is a wildcard."""
    ways = "|".join(re.escape(str(name).strip(".")).replace(r"\*", ".*") for name in names)
    return (re.compile(rf"(.*\.)?({ways})(\.|$)"),) if ways else ()


def _targeted(config: HFConfig, scheme: Scheme | None, targets: list[Any]) -> Rule:
    """compressed-tensors names a module in full, or by a regular expression after `re:`."""
    names = frozenset(map(str, targets))
    patterns = (_pattern(config, name[3:]) for name in sorted(names) if name.startswith("re:"))
    return Rule(scheme, tuple(patterns), names)


def _pattern(config: HFConfig, text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        config.invalid(f"{text!r} in quantization_config is no regular expression: {error}")
