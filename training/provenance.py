"""Letting an adapter say which weights on the Hub it was trained on.

PEFT records the path that the base model was loaded from. That has to stay, since the `Auto` classes load the code from
there too, and the release's repository has other code or none. So the Hub's id and commit are recorded beside it.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from ..files.hub_cache import HubCommit, find_commit


def tag_with_source(model: PreTrainedModel, shard_paths: Sequence[str]) -> HubCommit | None:
    """Return the commit that a model's shards belong to, if any, and name its repository in the model's cards."""
    commit = find_commit([Path(path) for path in shard_paths])
    if commit is not None:
        model.add_model_tags(f"base_model:{commit.repo_id}")
    return commit


def pin_revision(peft_configs: Mapping[str, Any], commit: HubCommit | None) -> None:
    """Record the commit in each adapter that names none. Loading from a folder ignores it."""
    for config in peft_configs.values():
        if commit is not None and config.revision is None:
            config.revision = commit.revision
