"""Resolves and validates policy names: a built-in name, or a user's `module:Class`."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, ValidationInfo

from orchestrator.core.policy import Policy, Reflexes
from orchestrator.mitigation.policies import BUILTIN_POLICIES
from orchestrator.serving.plugin_loader import Plugin, load_user_class, wrap_plugin_errors


def resolve_policy(name: str, plugin_directory: Path | None = None) -> Plugin:
    """Return the plugin for `name`. A user's module may be in `plugin_directory`."""
    if cls := BUILTIN_POLICIES.get(name):
        return Plugin(name, f"{cls.__module__}:{cls.__name__}")
    return Plugin(name, name, plugin_directory)


def _validate_policy_name(name: str, info: ValidationInfo) -> str:
    if cls := load_user_class(name, BUILTIN_POLICIES, "remedies", info.context):
        with wrap_plugin_errors(name):
            policy = cls()
        if not (isinstance(policy, Policy) and isinstance(policy.reflexes, Reflexes)):
            raise ValueError(f"{name} needs an attribute `reflexes`, such as Reflexes()")
    return name


PolicyName = Annotated[str, AfterValidator(_validate_policy_name)]
