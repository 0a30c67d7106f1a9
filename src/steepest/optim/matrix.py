"""The base class of optimizers for hidden matrices, which leave a model's other tensors to AdamW."""

import weakref
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, ClassVar, get_args

from torch import Tensor, nn

from steepest.optim.arguments import Group, Options, Params, Range, Unpack, check_value
from steepest.optim.base import plain_arithmetic
from steepest.optim.choice import Assignment, RuleChoice
from steepest.optim.elementwise import ElementwiseOptimizer
from steepest.optim.engine.bundles import Bundle
from steepest.optim.engine.counters import State
from steepest.optim.engine.layout import refuse_flattened
from steepest.optim.groups import parameter_groups
from steepest.optim.ops import Value
from steepest.optim.roles import MATRIX_ROLES, NamedRole, Role, models_holding, role_by_name, survey
from steepest.optim.rules.adam import Adam

_RANGES = {"momentum": Range(0, 1), "ns_steps": Range(0, 99), "precondition_frequency": Range(1)}


class MatrixOptions(Options, total=False):
    """The keyword arguments that every matrix optimizer takes. `MatrixOptimizer` explains them."""

    model: nn.Module | None
    roles: Mapping[str, Role] | None


class MatrixOptimizer(ElementwiseOptimizer):
    """An optimizer that gives hidden matrices an update rule of its own, and all other tensors AdamW's.

    `choice()` shows which tensors get which. A group with `matrix_rule=True` or `False` overrules that.

    Args:
        params: A model, whose biases and norms are then spared weight decay, or whatever torch.optim takes. In a plain
            list of nothing but matrices, as `torch.optim.Muon` takes, all count as hidden.
        defaults: The hyperparameters of each group that does not set its own.
        model: The model that holds `params`; without it, one is looked for among the living modules. Copies of its
            matrices must come as (name, tensor) pairs.
        roles: Roles for patterns of names, such as `{"head.*": "matrix", "*.router.weight": "other"}`.
        **options: Such as `graph` and `maximize`; see `BaseOptimizer`.
    """

    takes_model: ClassVar[bool] = True
    """Whether a study passes the model to the constructor, in place of its parameters."""

    recordable = False
    always_decouples = True
    multiplies_matrices = True

    matrix_counters: ClassVar[Mapping[str, float]] = {"step": 0.0}
    """What `counters` is to the other tensors, for the hidden matrices."""

    matrix_state: ClassVar[str]
    """The prefix of a state key that only hidden matrices have, by which a checkpoint shows a tensor's role."""

    update = staticmethod(Adam.update)

    def __init__(self, params: Params | nn.Module, defaults: Group, **options: Unpack[MatrixOptions]) -> None:
        model, patterns = options.pop("model", None), dict(options.pop("roles", None) or {})
        if isinstance(params, nn.Module):
            model, params = params, self.groups_of(params)
        if not isinstance(model, nn.Module | None):
            raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
        if not isinstance(params, Tensor | set | list):  # torch refuses the first two.
            params = list(params)  # type: ignore[assignment]
        self._findings: dict[Tensor, NamedRole] = {}
        self._model, self._patterns, self._built = None if model is None else weakref.ref(model), patterns, False
        super().__init__(params, defaults, **options)  # type: ignore[misc]
        self._built = True
        if model is None and not patterns and all(isinstance(item, Tensor) and item.ndim == 2 for item in params):
            (group,) = self.param_groups
            group["roles"] = ["other" if param.is_complex() else "matrix" for param in group["params"]]
        self._assign_roles()
        names = [tensor.name for tensor in self.choice().tensors]
        for pattern, role in patterns.items():
            check_value("role", role, list(get_args(Role)))
            if not any(fnmatchcase(name, pattern) for name in names):
                raise ValueError(f"Invalid roles: {pattern!r} matches no parameter. They have names like {names[0]!r}")

    def __getstate__(self) -> dict[str, Any]:
        own = {param: self._findings.get(param) for group in self.param_groups for param in group["params"]}
        findings = {param: finding for param, finding in own.items() if finding}
        return super().__getstate__() | {"_findings": findings, "_patterns": self._patterns}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_findings": {}, "_patterns": {}, "_model": None, "_built": True} | vars(self) | state)

    @staticmethod
    def groups_of(model: nn.Module) -> list[Group]:
        """Make the parameter groups for a model that was passed in place of its parameters.

        Args:
            model: The model.
        """
        return parameter_groups(model)

    def step_matrices(self, bundle: Bundle, group: Group) -> None:
        """Update hidden matrices. Subclasses define this, and end it with `descend_along_work`.

        Args:
            bundle: The matrices, with their gradients and state.
            group: Their parameter group.
        """
        raise NotImplementedError

    def step_others(self, index: int, params: list[Tensor], roles: list[Role], group: Group) -> None:
        """Update a group's tensors that are not hidden matrices, by AdamW.

        Args:
            index: The group's position in `param_groups`.
            params: Those tensors, as far as they have gradients.
            roles: The role of each.
            group: Their hyperparameters.
        """
        super().step_group(index, params, self._adamw_group(group))

    def descend_along_work(self, bundle: Bundle, group: Group, rate: float) -> None:
        """End a step with θ ← (1 − ηλ)θ − rate·work.

        Args:
            bundle: The matrices, whose scratch buffer `work` holds the direction.
            group: Their parameter group, which has η and λ.
            rate: The factor of the direction.
        """
        bundle.descend(_along_work, group | {"rate": rate}, ElementwiseOptimizer.decay)

    def has_momentum(self, group: Group) -> bool:
        return True

    def rule_of(self, role: Role) -> str:
        """Name the optimizer that updates some tensors, for the table that `choice` prints.

        Args:
            role: The role of those tensors.
        """
        return type(self).__name__ if role in MATRIX_ROLES else "AdamW"

    def state_size(self, param: Tensor, role: Role, group: Group) -> int:
        """Count, roughly, the numbers that are kept for a hidden matrix.

        Args:
            param: The matrix.
            role: Its role, which is "matrix" or "stack".
            group: Its parameter group.
        """
        return param.numel()

    def skipped_axes(self) -> dict[Tensor, tuple[int, ...]]:
        """Find the axes of hidden matrices that are too long to be preconditioned."""
        return {}

    def choice(self) -> RuleChoice:
        """Show the name, shape, role and update rule of each tensor. Print the result for a table."""
        tensors, skipped = [], self.skipped_axes()
        for index, group in enumerate(self.param_groups):
            for position, (param, role) in enumerate(zip(group["params"], self.roles(group), strict=True)):
                name = self._name(group, position) or f"param_groups[{index}][{position}]"
                shape = () if nn.parameter.is_lazy(param) else tuple(param.shape)
                tensors.append(Assignment(name, shape, role, self.rule_of(role), skipped.get(param, ())))
        return RuleChoice(tuple(tensors))

    def check_group(self, group: Group) -> None:
        super().check_group(group)
        for name, allowed in _RANGES.items():
            if group.get(name) is not None:
                check_value(name, group[name], allowed)
        for role in group.get("roles", ()):
            check_value("role", role, list(get_args(Role)))

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict) and "eps" in param_group and "adamw_eps" in self.defaults:
            param_group.setdefault("adamw_eps", param_group["eps"])
        super().add_param_group(param_group)
        try:
            if self._built:
                self._assign_roles()
        except ValueError:
            self.param_groups.pop()
            raise

    def _adamw_group(self, group: Group) -> Group:
        """Return a copy of `group` whose `lr`, `betas` and `eps` are those for the tensors that AdamW updates."""
        return group | {
            "lr": group["lr"] * group.get("adamw_lr_ratio", 1),
            "betas": group["betas"] if "betas" in group else group["adamw_betas"],
            "eps": group["adamw_eps"] if "adamw_eps" in group else group["eps"],
        }

    def step_group(self, index: int, params: list[Tensor], group: Group) -> None:
        matrices, stacked, others, roles = [], [], [], []
        for param, role in zip(group["params"], self.roles(group), strict=True):
            if param.grad is None:
                continue
            if role in MATRIX_ROLES:
                matrices.append(param)
                stacked.append(role == "stack")
            else:
                others.append(param)
                roles.append(role)
        if others:
            if _forced_matrix_rule(group) is not False:
                refuse_flattened(others[0])  # Every flattened matrix has passed for a vector.
            self.step_others(index, others, roles, group)
        if matrices:
            bundles = self._planners[index, "matrices"].bundles(
                self,
                matrices,
                stacked,
                self.matrix_counters,
                lambda param, is_stack: self.state_size(param, "stack" if is_stack else "matrix", group),
            )
            with plain_arithmetic():
                for bundle in bundles:
                    self.step_matrices(bundle, group)

    def check_loaded(self, param: Tensor, state: State, group: Group) -> None:
        if not self._is_matrix_state(state):
            super().check_loaded(param, state, self._adamw_group(group))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of a checkpoint, with the roles that its tensors had when it was saved."""
        own = {
            p: role for group in self.param_groups for p, role in zip(group["params"], self.roles(group), strict=True)
        }
        super().load_state_dict(state_dict)
        for group in self.param_groups:
            if "roles" not in group:  # The checkpoint is torch's, or release 0.1's.
                group["roles"] = [self._role_in_state(param, own[param]) for param in group["params"]]

    def _is_matrix_state(self, state: State) -> bool:
        return any(name.startswith(self.matrix_state) for name in state)

    def _role_in_state(self, param: Tensor, otherwise: Role) -> Role:
        if not (state := self.state.get(param)):
            return otherwise
        if self._is_matrix_state(state):
            return "matrix"
        return "other" if otherwise in MATRIX_ROLES else otherwise

    def roles(self, group: Group) -> list[Role]:
        """Give the role of each of a group's tensors.

        Args:
            group: One of `param_groups`.
        """
        if not _has_roles(group):  # Its list of parameters was edited.
            self._assign_roles()
        forced, roles = _forced_matrix_rule(group), group["roles"]
        if forced is None:
            return roles
        return [
            role
            if (role in MATRIX_ROLES) == forced
            else _role_if_possible(param, "matrix" if forced else "other", role)
            for param, role in zip(group["params"], roles, strict=True)
        ]

    def _name(self, group: Group, position: int) -> str:
        if len(group.get("param_names", ())) == len(group["params"]):
            return group["param_names"][position]
        finding = self._findings.get(group["params"][position])
        return finding.name if finding else ""

    def _assign_roles(self) -> None:
        groups = [group for group in self.param_groups if not _has_roles(group)]
        unknown = [param for group in groups for param in group["params"] if param not in self._findings]
        model = self._model() if self._model else None
        if unknown:
            for holder in models_holding(unknown) if model is None else [model]:
                self._findings |= survey(holder)
        for group in groups if model is not None else ():
            self._find_copies(group)
        for group in groups:
            group["roles"] = [self._decide_role(param, self._name(group, i)) for i, param in enumerate(group["params"])]

    def _find_copies(self, group: Group) -> None:
        """Match tensors that the model does not hold to its own by name, and refuse matrices that have no match."""
        by_name = {finding.name: finding for finding in self._findings.values()}
        for position, param in enumerate(group["params"]):
            if param in self._findings:
                continue
            if (name := self._name(group, position)) in by_name:
                self._findings[param] = by_name[name]
            elif role_by_name(param, name) in MATRIX_ROLES and _forced_matrix_rule(group) is None:
                raise ValueError(
                    f"model= does not hold the parameter {name or f'of shape {tuple(param.shape)}'}, so "
                    f"{type(self).__name__} cannot tell whether it is a hidden matrix. Pass copies as (name, tensor) "
                    "pairs with the model's names, or put it in a group with matrix_rule=True or False."
                )

    def _decide_role(self, param: Tensor, name: str) -> Role:
        role = self._findings.get(param, NamedRole(name, role_by_name(param, name))).role
        if self._is_matrix_state(self.state.get(param, {})) != (role in MATRIX_ROLES):
            role = self._role_in_state(param, role)
        for pattern, wanted in self._patterns.items():
            if fnmatchcase(name, pattern):
                role = _role_if_possible(param, wanted, role)
        return role


def take_gradient(p: Value, g: Value, s: Any, h: Any) -> None:
    """Copy the gradient into the scratch buffer. This is a pass for `Bundle.run`."""
    s.work = g


def _along_work(p: Value, g: Value, s: Any, h: Any) -> Value:
    return p - h.rate * s.work


def _has_roles(group: Group) -> bool:
    return "roles" in group and len(group["roles"]) == len(group["params"])


def _forced_matrix_rule(group: Group) -> bool | None:
    forced = group.get("matrix_rule", group.get("use_muon"))
    return None if forced is None else bool(forced)


def _role_if_possible(param: Tensor, wanted: Role, otherwise: Role) -> Role:
    """Give the wanted role, if the tensor has the axes for it."""
    if nn.parameter.is_lazy(param):
        return otherwise if otherwise == "vector" else wanted
    if param.ndim < 2 or (wanted in MATRIX_ROLES and (param.is_complex() or not param.numel())):
        return otherwise
    return "matrix" if wanted == "stack" and param.ndim == 2 else wanted
