"""Python functions as `torch.library` operators, which `torch.compile` calls without tracing into them.

`torch.library.custom_op` would do, but its first call imports the compiler, which takes over a second.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from itertools import islice
from typing import Any, Concatenate, NamedTuple, get_args, get_type_hints

import torch
from torch import Tensor
from torch.compiler import is_compiling

# torch asks `inspect` which module registers an operator. Untold, it would search all loaded modules.
inspect.modulesbyfile[__file__] = __name__


class Form(NamedTuple):
    """How an argument of one Python type travels, as one or more of the types that a schema knows."""

    types: tuple[str, ...]
    flatten: Callable[[Any], Sequence[Any]] = lambda value: (value,)
    rebuild: Callable[..., Any] = lambda value: value


PLAIN_FORMS: Mapping[Any, Form] = {
    Tensor: Form(("Tensor",)),
    Tensor | None: Form(("Tensor?",)),
    int: Form(("SymInt",)),
    float: Form(("float",)),
    bool: Form(("bool",)),
    str: Form(("str",)),
}


class Operator[**P, R]:
    """Registers `function`, which returns new tensors, as `torch.ops.gpuenc.<its name>`.

    The schema comes from its annotations. `shapes` takes the same arguments, and returns empty tensors
    like its results. Outside the compiler, a call goes straight to `function`.
    """

    def __init__(
        self, function: Callable[P, R], shapes: Callable[..., Any], forms: Mapping[Any, Form] = PLAIN_FORMS
    ) -> None:
        hints, parameters = get_type_hints(function), inspect.signature(function).parameters
        self.function, self.name = function, function.__name__.lstrip("_")
        self.defaults = {name: parameter.default for name, parameter in parameters.items()}
        self.forms = [forms[hints[name]] for name in parameters]
        kinds = {
            f"{name}{place or ''}": kind
            for name, form in zip(parameters, self.forms, strict=True)
            for place, kind in enumerate(form.types)
        }
        self.flat_names, self.parameters = list(kinds), ", ".join(f"{kinds[name]} {name}" for name in kinds)
        result = hints["return"]
        self.record = result if hasattr(result, "_fields") else None
        results = ["Tensor"] * len(getattr(result, "_fields", get_args(result))) or ["Tensor"]
        schema = f"({self.parameters}) -> ({', '.join(results)})"
        self.op = register(self.name, schema, self._on_flat(function), self._on_flat(shapes))

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.dispatch(*args, **kwargs) if is_compiling() else self.function(*args, **kwargs)

    def dispatch(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call through torch's dispatcher."""
        results = self.op(*self.flatten(*args, **kwargs))
        return results if self.record is None else self.record(*results)

    def flatten(self, *args: P.args, **kwargs: P.kwargs) -> list[Any]:
        """The function's arguments as the operator's."""
        rest = [kwargs.get(name, default) for name, default in self.defaults.items()][len(args) :]
        pairs = zip(self.forms, [*args, *rest], strict=True)
        return [part for form, value in pairs for part in form.flatten(value)]

    def rebuild(self, flat: Sequence[Any]) -> list[Any]:
        """The operator's arguments as the function's."""
        parts = (part.contiguous() if isinstance(part, Tensor) else part for part in flat)
        return [form.rebuild(*islice(parts, len(form.types))) for form in self.forms]

    def _on_flat(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*flat: Any) -> Any:
            results = function(*self.rebuild(flat))  # the compiler relies on their strides
            return (
                results.contiguous() if isinstance(results, Tensor) else (*map(Tensor.contiguous, results),)
            )

        return call


def register(name: str, schema: str, function: Callable[..., Any], shapes: Callable[..., Any]) -> Any:
    """Define an operator for all devices. It may wait for a GPU, so CUDA graphs must leave it out."""
    qualified = f"gpuenc::{name}"
    torch.library.define(qualified, schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe))
    torch.library.impl(qualified, "default", function)
    torch.library.register_fake(qualified, shapes)
    return getattr(torch.ops.gpuenc, name).default


def guard[**P](check: Callable[Concatenate[Tensor, P], None]) -> Callable[Concatenate[Tensor, P], Tensor]:
    """Make a check of a tensor's values raise its error in compiled code too. Go on with what it returns.

    There the tensor comes back plus a zero that the check makes, so the compiler can neither drop the
    check nor run it after the work that it protects.
    """

    @wraps(check)
    def passed(tensor: Tensor, *args: Any) -> Tensor:
        check(tensor, *args)  # type: ignore[call-arg]
        return tensor.new_zeros(())

    passed.__annotations__ = get_type_hints(check) | {"return": Tensor}
    operator: Operator = Operator(passed, lambda tensor, *_: tensor.new_empty(()))

    def checked(tensor: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> Tensor:
        if is_compiling():
            detached = [part.detach() if isinstance(part, Tensor) else part for part in (tensor, *args)]
            return tensor + operator.dispatch(*detached, **kwargs)
        check(tensor, *args, **kwargs)
        return tensor

    return checked
