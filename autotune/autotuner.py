"""The decorator. A known key costs a dictionary look-up; a new one is looked up in the database, and else searched."""

import inspect
import os
import re
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property, partial
from time import monotonic
from typing import Any

import torch
import triton

from ..kernels.errors import FieldError, TilepickError
from ..kernels.instance import Instance, content_id
from ..kernels.ops.triton_call import TritonCall
from ..kernels.runtimes import platform_devices
from ..kernels.targets import Platform
from ..profiler.exploring import distance, expected_gaps
from .checking import Disagreement, Reference
from .identity import call_of, config_instance, function_text, source_text
from .operands import NoRoom
from .store import Store, one_at_a_time
from .trials import Checks, DeviceFault, Trials

Configs = dict[Instance, triton.Config]
Choice = tuple[triton.Config, dict[str, Any]]  # with its keyword arguments

_TRITONS = inspect.signature(triton.autotune)  # read now, since a caller may put ours in its place


def autotune(
    configs: Sequence[triton.Config],
    key: Sequence[str],
    *arguments: Any,
    reference: Reference | None = None,
    tolerance: float | None = None,
    scratch: Sequence[str] = (),
    read_only: Sequence[str] = (),
    **options: Any,
) -> Callable[[Any], "Autotuner"]:
    """Takes the place of `triton.autotune`, with its arguments and four more.

    `reference` takes the call's arguments in a dictionary, and returns the right contents of tensors by name.
    `tolerance` is the error allowed, as a share of the largest result nearby; by default it follows from the types.
    `scratch` names tensors whose contents may differ between right configurations.
    `read_only` names tensors that the kernel never writes, which then need no copy.
    """
    given = _TRITONS.bind(configs, key, *arguments, **options).arguments
    checks = Checks(reference, tolerance, scratch, read_only)
    return lambda fn: Autotuner(fn, checks, **{"reset_to_zero": None, "restore_value": None} | dict(given))


class Autotuner(triton.runtime.Autotuner):  # type: ignore[misc]
    """A subclass, so that torch.compile and whatever else inspects Triton's knows it too."""

    def __init__(self, fn: Any, checks: Checks, **options: Any) -> None:
        super().__init__(fn, fn.arg_names, **options)
        for option in ("scratch", "read_only"):
            if isinstance(names := getattr(checks, option), str) or not set(names) <= set(self.arg_names):
                raise FieldError(option, f"must be a list out of {', '.join(self.arg_names)}")
        self._checks = checks
        self._key_places = [(name, self.arg_names.index(name)) for name in self.keys if name in self.arg_names]
        self._choices: dict[Hashable, Choice] = {}
        self._guesses: dict[Hashable, Choice] = {}  # which a later call that may time things replaces
        self._compiled: set[Instance] = set()
        self._stores: dict[torch.device, Store] = {}

    def run(self, *args: Any, **kwargs: Any) -> Any:
        count = len(args)
        key = (
            *[args[at] if at < count else kwargs.get(name) for name, at in self._key_places],
            *[getattr(each, "dtype", None) for each in args if type(each) is not int],
            *[(name, each.dtype) for name, each in kwargs.items() if hasattr(each, "dtype")],
        )
        if (choice := self._choices.get(key)) is None:
            return self._run_new(key, args, kwargs)
        return self._launch(choice, args, kwargs)

    def _launch(self, choice: Choice, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        config, settings = choice
        self.best_config = config
        if config.pre_hook is not None:
            config.pre_hook({**dict(zip(self.arg_names, args, strict=False)), **kwargs, **settings})
        return self.fn.run(*args, **kwargs, **settings)

    def _run_new(self, key: Hashable, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if len(self.configs) == 1:
            return self._launch(self._choices.setdefault(key, _choice(self.configs[0])), args, kwargs)
        device = self._device()
        may_time = not (_only_predicts() or kwargs.get("warmup") or _capturing(device))
        if not may_time and key in self._guesses:
            return self._launch(self._guesses[key], args, kwargs)
        self.nargs = dict(zip(self.arg_names, args, strict=False))
        arguments = self.nargs | kwargs
        configs = {config_instance(self.base_fn.__name__, each): each for each in self.prune_configs(kwargs)}
        if conflicts := sorted(arguments.keys() & {name for each in configs.values() for name in each.kwargs}):
            raise ValueError(f"Conflicting meta-parameters: {', '.join(conflicts)} are set by the configurations")
        store, call = self._store(device), self._call(arguments)
        store.refresh(call)
        if not store.times_us(call, list(configs)):
            store.refresh()
            if may_time and not self._tune(store, call, configs, arguments, device):
                self._choices[key], result = self._guess(store, call, configs, args, kwargs)
                return result
        if not (times_us := store.times_us(call, list(configs))):
            self._guesses[key], result = self._guess(store, call, configs, args, kwargs)
            return result
        listed = list(configs.values())
        choice = self._choices[key] = _choice(listed[min(times_us, key=times_us.__getitem__)])
        self.configs_timings = {listed[at]: [time_us / 1000] * 3 for at, time_us in times_us.items()}
        self.cache[self._tritons_key(arguments)] = choice[0]
        self.pre_hook(arguments | choice[1], reset_only=True)  # as Triton does after it has tuned
        return self._launch(choice, args, kwargs)

    def _tune(
        self, store: Store, call: TritonCall, configs: Configs, arguments: Mapping[str, Any], device: torch.device
    ) -> bool:
        """False if there is no room to."""
        name, start_s = self.base_fn.__name__, monotonic()
        with one_at_a_time(call), torch.no_grad():
            store.refresh(call)
            if store.times_us(call, list(configs)):
                return True
            crashed = store.having("crashed")
            if not (configs := {each: config for each, config in configs.items() if each.id not in crashed}):
                raise TilepickError(f"every configuration of {name} has faulted the GPU before")
            try:
                has_product = bool(re.search(r"\bdot(_scaled)?\(", self._source_text))
                trials = Trials(self, configs, arguments, device, self._checks, has_product=has_product)
                trials.search(_gaps(store, call, list(configs)), self._compiled)
            except (NoRoom, torch.OutOfMemoryError) as error:
                warnings.warn(f"tilepick does not tune {name}: {error}", stacklevel=1)
                return False
            except Disagreement as error:
                raise Disagreement(f"{name}: {error}") from None
            except DeviceFault:
                store.add(call, trials.failures)
                raise
            findings = trials.findings
            self._compiled |= {each for each, finding in findings.items() if finding.time_us}
            wrong = {each.name: finding.detail for each, finding in findings.items() if finding.outcome == "wrong"}
            if not any(finding.time_us for finding in findings.values()):
                first, detail = next(iter((wrong or {e.name: f.detail for e, f in findings.items()}).items()))
                raise TilepickError(f"no configuration of {name} runs and is right. Under {first}: {detail}")
            store.add(call, findings)
        if wrong:
            first, detail = next(iter(wrong.items()))
            warnings.warn(f"tilepick left out {len(wrong)} wrong configurations. Under {first}: {detail}", stacklevel=1)
        self.bench_time = monotonic() - start_s
        if triton.knobs.autotuning.print:
            best = min(findings, key=lambda each: findings[each].time_us or float("inf"))
            print(f"{call}: tried {len(findings)} of {len(configs)} in {self.bench_time:.2f} s; best: {best.name}")
        return True

    def _guess(
        self, store: Store, call: TritonCall, configs: Configs, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Choice, Any]:
        """Launch what did best on the nearest keys, or else the first in the list, of those that can be launched."""
        instances, barred = list(configs), store.having("wrong", "crashed")
        refusal: Exception = TilepickError(f"every configuration of {self.base_fn.__name__} has failed on some key")
        for at in dict.fromkeys([*_gaps(store, call, instances), *range(len(instances))]):
            if instances[at].id not in barred:
                try:
                    return (choice := _choice(configs[instances[at]])), self._launch(choice, args, kwargs)
                except triton.TritonError as error:
                    refusal = error
        raise refusal

    def _call(self, arguments: Mapping[str, Any]) -> TritonCall:
        values = {name: arguments[name] for name, _ in self._key_places if name in arguments}
        for name in self.arg_names:
            if dtype := getattr(arguments.get(name), "dtype", None):
                values[f"{name}.dtype"] = dtype
        return call_of(self.base_fn.__name__, self._source, values)

    def _tritons_key(self, arguments: Mapping[str, Any]) -> tuple[Any, ...]:
        dtypes = [str(each.dtype) for each in arguments.values() if hasattr(each, "dtype")]
        return (*(arguments[name] for name, _ in self._key_places if name in arguments), *dtypes)

    @cached_property
    def _source_text(self) -> str:
        return source_text(self.fn)

    @cached_property
    def _source(self) -> str:
        """Of all that a winner depends on, but for the key and the device."""
        checks, name = self._checks, self.base_fn.__name__
        checked_by = function_text(checks.reference), checks.tolerance, sorted(checks.scratch)
        configs = sorted(config_instance(name, config).id for config in self.configs)
        return content_id(self._source_text, configs, checked_by, triton.__version__, self._interpreted)[:12]

    @cached_property
    def _interpreted(self) -> bool:
        kernel = self.fn
        while not inspect.isfunction(kernel.fn):
            kernel = kernel.fn
        return not isinstance(kernel, triton.JITFunction)

    def _device(self) -> torch.device:
        return torch.device("cpu") if self._interpreted else triton.runtime.driver.active.get_active_torch_device()

    def _store(self, device: torch.device) -> Store:
        if device not in self._stores:
            self._stores[device] = Store(partial(_device_name, device), f"triton-{triton.__version__}-{self._source}")
        return self._stores[device]


def _choice(config: triton.Config) -> Choice:
    return config, config.all_kwargs()


def _gaps(store: Store, call: TritonCall, instances: Sequence[Instance]) -> dict[int, float]:
    others = store.findings.keys() - {call}
    return expected_gaps(
        (distance(call.values, other.values), store.times_us(other, instances)) for other in sorted(others, key=str)
    )


def _only_predicts() -> bool:
    if (mode := os.environ.get("TILEPICK_AUTOTUNE") or "tune") not in ("tune", "predict"):
        raise FieldError("TILEPICK_AUTOTUNE", "must be tune or predict")
    return mode == "predict"


def _capturing(device: torch.device) -> bool:
    return device.type != "cpu" and bool(torch.cuda.is_current_stream_capturing())


def _device_name(device: torch.device) -> str:
    platform: Platform = "host" if device.type == "cpu" else "hip" if torch.version.hip else "cuda"
    return platform_devices(platform)[int(device.index or 0)].device.name
