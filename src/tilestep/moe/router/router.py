"""A layer's router is a weight, and the rule by which it chooses."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilestep._core.checks import (
    FLOATS,
    Unsupported,
    UnsupportedType,
    check_device,
    check_flag,
    check_int,
    check_optional,
    check_tensor,
)
from tilestep._runtime.plans import Bundle, Packed

MAX_EXPERTS = 1024
MAX_TOP_K = 32
SCORINGS = ("softmax", "sigmoid")


class Rule(NamedTuple):
    """A rule holds the options of a `Router` that are not tensors."""

    top_k: int
    scoring: str
    renormalize: bool
    num_groups: int
    topk_groups: int
    scale: float


class Router(Bundle):
    """A `Router` wraps a router's weight, [experts, hidden], without copying it. In fp32:

        scores = softmax or sigmoid of (x . weight^T + bias)
        choice = scores + correction_bias

    The experts form `num_groups` equal runs. A group scores the sum of its two best choices with a `correction_bias`,
    and its best one without. A token takes the `top_k` best choices within its `topk_groups` best groups, and a tie
    goes to the lower id. Their weights are their scores, divided by their sum if `renormalize`, times `scale`.
    """

    weight: Tensor
    bias: Tensor | None
    correction_bias: Tensor | None
    _rule: Rule

    def __init__(
        self,
        weight: Tensor,
        top_k: int,
        *,
        scoring: str = "softmax",
        renormalize: bool = True,
        bias: Tensor | None = None,
        correction_bias: Tensor | None = None,
        num_groups: int = 1,
        topk_groups: int = 1,
        scale: float = 1.0,
    ) -> None:
        self.weight, self.bias, self.correction_bias = weight, bias, correction_bias
        self._rule = Rule(top_k, scoring, renormalize, num_groups, topk_groups, scale)
        if not torch.compiler.is_dynamo_compiling():  # The operator checks again when it runs.
            self._rule = _checked(self._rule)
            self._check()

    def to(self, device: torch.device | str | int) -> "Router":
        """Return the same router on `device`. Tensors that are there already are not copied."""
        check_device(device)
        *tensors, rule = self._operands()
        return self._unchecked(*[None if tensor is None else tensor.to(device) for tensor in tensors], rule)

    @property
    def top_k(self) -> int:
        return self._rule.top_k

    @property
    def scoring(self) -> str:
        return self._rule.scoring

    @property
    def renormalize(self) -> bool:
        return self._rule.renormalize

    @property
    def num_groups(self) -> int:
        return self._rule.num_groups

    @property
    def topk_groups(self) -> int:
        return self._rule.topk_groups

    @property
    def scale(self) -> float:
        return self._rule.scale

    @property
    def num_experts(self) -> int:
        return self.weight.shape[0]

    @property
    def hidden_size(self) -> int:
        return self.weight.shape[1]

    @property
    def device(self) -> torch.device:
        return self.weight.device

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self._rule._asdict().items())
        return f"Router(experts={self.num_experts}, hidden={self.hidden_size}, {options}, device={self.device})"

    # What follows is for the rest of tilestep.

    @property
    def _groups(self) -> int:
        """Count the groups that matter: where all are kept, one group of every expert chooses the same."""
        return self.num_groups if self.topk_groups < self.num_groups else 1

    def _check(self) -> None:
        check_tensor("the router's weight", self.weight, FLOATS, ("experts", "hidden"))
        experts = check_int("the router's number of experts", self.num_experts, 1, MAX_EXPERTS)
        check_int("the router's hidden size", self.hidden_size, 1)
        check_optional("the router's bias", self.bias, FLOATS, (experts,), device=self.device)
        check_optional("correction_bias", self.correction_bias, FLOATS, (experts,), device=self.device)
        top_k, _, _, groups, kept, _ = _checked(self._rule)
        if experts % groups:
            raise Unsupported(f"num_groups is {groups}; expected a divisor of the {experts} experts")
        if top_k > (within := experts // groups * kept):
            where = "" if kept == groups else f" in {kept} of {groups} groups"
            raise Unsupported(f"top_k is {top_k}; expected at most the {within} experts{where}")
        if self.correction_bias is not None and self._groups == experts > 1:
            raise Unsupported(f"num_groups is {groups}; with a correction_bias, expected two or more experts a group")

    def _operands(self) -> tuple[Any, ...]:
        return self.weight, self.bias, self.correction_bias, self._rule

    def _operand_names(self) -> list[str]:
        return ["weight", "bias", "correction_bias", "rule"]

    def _for_planner(self, operands: Sequence[Any]) -> "Router":
        return self._unchecked(*operands)

    @classmethod
    def _unchecked(cls, *operands: Any) -> "Router":
        """Rebuild a router from its `_operands`, on a hot path. An operator checks it whenever it makes a plan."""
        router = cls.__new__(cls)
        router.weight, router.bias, router.correction_bias, router._rule = operands
        return router

    def _pack(self) -> Packed:
        *tensors, (top_k, scoring, renormalize, groups, kept, scale) = self._operands()
        return scoring, tensors, [top_k, int(renormalize), groups, kept], [scale]

    @classmethod
    def _unpack(cls, key: str, tensors: Sequence[Any], integers: Sequence[int], floats: Sequence[float]) -> Any:
        top_k, renormalize, groups, kept = integers
        return cls._unchecked(*tensors, Rule(top_k, key, bool(renormalize), groups, kept, floats[0]))


def _checked(rule: Rule) -> Rule:
    """Return the rule in plain Python values."""
    if not isinstance(rule.scoring, str) or rule.scoring not in SCORINGS:
        raise Unsupported(f"scoring is {rule.scoring!r}; expected {' or '.join(map(repr, SCORINGS))}")
    if isinstance(rule.scale, bool) or not isinstance(rule.scale, Real):
        raise UnsupportedType(f"scale must be a number, got {type(rule.scale).__name__}")
    if not math.isfinite(rule.scale):
        raise Unsupported(f"scale is {rule.scale}; expected a finite number")
    groups = check_int("num_groups", rule.num_groups, 1, MAX_EXPERTS)
    return Rule(
        check_int("top_k", rule.top_k, 1, MAX_TOP_K),
        rule.scoring,
        check_flag("renormalize", rule.renormalize),
        groups,
        check_int("topk_groups", rule.topk_groups, 1, groups),
        float(rule.scale),
    )
