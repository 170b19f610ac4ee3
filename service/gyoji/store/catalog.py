"""Resolution of scenario ids and policy references, both built in and stored."""

import contextlib
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

from gyoji.core import plugins
from gyoji.core.card import Card
from gyoji.core.errors import (
    ConflictError,
    InvalidInputError,
    NotFoundError,
    StorageError,
    UnavailableError,
    describe_unknown_name,
)
from gyoji.core.policy import Policy
from gyoji.core.scenario import Scenario, is_in_family
from gyoji.core.settings import Settings
from gyoji.policies.baselines import COMMON_BASELINES
from gyoji.policies.model import WEIGHTS_FILE
from gyoji.policies.stored import list_exportable_files, read_card, read_file, read_policy
from gyoji.policies.timing_plan import check_timing_export
from gyoji.store.data_directory import DataDirectory, check_name
from gyoji.store.gymnasium import build_gymnasium_scenarios
from gyoji.store.policies import LATEST, PolicyStore, split_reference
from gyoji.store.scenarios import ScenarioStore

_POLICY_CACHE_SIZE = 64
_CARD_CACHE_SIZE = 4096

_log = logging.getLogger(__name__)


@dataclass
class ShippedPolicy:
    """An exported policy in `directory`, which a scenario offers as `name`. It loads lazily."""

    name: str
    directory: Path

    @cached_property
    def card(self) -> Card:
        """The exported card, as version 1 of `name`."""
        overrides = {"name": self.name, "version": 1, "kind": "shipped"}
        return read_card(self.directory).model_copy(update=overrides)

    @cached_property
    def policy(self) -> Policy:
        """The policy, read from `directory` on first access."""
        return read_policy(self.card, self.directory)


class _BuiltInPolicies:
    """The baselines and shipped policies of installed scenarios, which are imported on demand."""

    def __init__(self) -> None:
        self._entries: dict[str, Policy | ShippedPolicy] = {
            policy.card.name: policy for policy in COMMON_BASELINES
        }
        self._unsearched_ids = plugins.list_scenario_ids()

    def register_scenario(self, scenario: Scenario) -> Scenario:
        """Record the policies of `scenario`, which is already imported, and return it."""
        for policy in scenario.baselines:
            self._entries.setdefault(policy.card.name, policy)
        for name, directory in scenario.shipped.items():
            self._entries.setdefault(name, ShippedPolicy(name, directory))
        return scenario

    def find_entry(self, name: str) -> Policy | ShippedPolicy | None:
        """Return the built-in policy `name`, or None if there is none.

        Scenarios are imported until it is found, starting with one whose id is a suffix of `name`.
        """
        while name not in self._entries and (unsearched_ids := self._unsearched_ids):
            scenario_id = max(unsearched_ids, key=name.endswith)
            with contextlib.suppress(UnavailableError):
                self.register_scenario(plugins.load_scenario(scenario_id))
            self._unsearched_ids = [other for other in unsearched_ids if other != scenario_id]
        return self._entries.get(name)

    def list_names(self) -> list[str]:
        """Import all scenarios, and return the names of their policies, baselines first."""
        for scenario in plugins.load_all_scenarios():
            self.register_scenario(scenario)
        return sorted(
            self._entries, key=lambda name: isinstance(self._entries[name], ShippedPolicy)
        )


class Catalog:
    """All scenarios and policies. Each lookup reads the latest changes of other processes.

    A policy reference `ref` is `name` (its newest version), `name@3` or `name@alias`. A method
    that takes one raises `NotFoundError` if it does not resolve, and `StorageError` if a file
    that the method reads is damaged.

    Args:
        settings: Provides the path of the data directory. Defaults to the environment's.
        job_id: The job that this process runs, which is recorded with each version that it adds.
    """

    def __init__(self, settings: Settings | None = None, job_id: str | None = None) -> None:
        self.data_directory = directory = DataDirectory((settings or Settings.load()).home)
        self.stored_policies = store = PolicyStore(directory, self.check_policy_name, job_id)
        self.uploads = ScenarioStore(directory)
        self._gymnasium_scenarios = build_gymnasium_scenarios()
        self._built_ins = _BuiltInPolicies()

        # The signature is in the cache key because copying or restoring `policies/` can put other
        # files under the same version number.
        @lru_cache(_CARD_CACHE_SIZE)
        def load_card(name: str, version: int, _signature: object) -> Card:
            return store.read_card(name, version)

        @lru_cache(_POLICY_CACHE_SIZE)
        def load_policy(name: str, version: int, signature: object) -> Policy:
            card = load_card(name, version, signature)
            return read_policy(card, store.get_directory(name, version))

        self._load_card, self._load_policy = load_card, load_policy

    def get_scenario(self, scenario_id: str) -> Scenario:
        """Return the installed, Gymnasium or uploaded scenario `scenario_id`.

        Raises:
            NotFoundError: There is no such scenario.
            StorageError: It is a damaged upload.
        """
        if scenario_id in plugins.list_scenario_ids():
            return self._built_ins.register_scenario(plugins.load_scenario(scenario_id))
        scenario = self._gymnasium_scenarios.get(scenario_id)
        if scenario := scenario or self.uploads.find_scenario(scenario_id):
            return scenario
        known_ids = self.list_built_in_scenario_ids() + self.uploads.list_ids()
        raise NotFoundError(describe_unknown_name("scenario", scenario_id, known_ids))

    def list_scenarios(self) -> list[Scenario]:
        """Return the installed scenarios, then the Gymnasium ones, then the intact uploads."""
        built_in = [*plugins.load_all_scenarios(), *self._gymnasium_scenarios.values()]
        return [*built_in, *self.uploads.iter_scenarios()]

    def list_built_in_scenario_ids(self) -> list[str]:
        """Return the ids of the installed and Gymnasium scenarios, which no upload may use."""
        return [*plugins.list_scenario_ids(), *self._gymnasium_scenarios]

    def get_policy(self, ref: str) -> Policy:
        """Return the policy that `ref` resolves to. It is the same object while it is cached."""
        if stored := self._resolve_stored(ref):
            return self._load_policy(*stored, self.stored_policies.get_signature(*stored))
        entry = self._resolve_built_in(ref)
        return entry.policy if isinstance(entry, ShippedPolicy) else entry

    def get_card(self, ref: str) -> Card:
        """Return the card of the policy `ref`, without loading its model."""
        stored = self._resolve_stored(ref)
        return self._get_stored_card(*stored) if stored else self._resolve_built_in(ref).card

    def list_cards(self, scenario: Scenario | None = None) -> list[Card]:
        """Return the card of the newest version of each intact policy.

        If `scenario` is provided, only the policies for its family are included.
        """
        cards = self._iter_cards(dict.fromkeys(self._list_policy_names()))
        return [card for card in cards if scenario is None or is_in_family(card, scenario)]

    def list_versions(self, name: str) -> list[Card]:
        """Return the cards of all intact versions of the policy `name`, oldest first."""
        refs = (f"{name}@{version}" for version in self.stored_policies.get_index(name).versions)
        return list(self._iter_cards(refs)) or [self.get_card(name)]

    def get_aliases(self, name: str) -> dict[str, int]:
        """Return the version that each alias of the policy `name` points at."""
        stored = self._resolve_stored(name)
        policy_name = stored[0] if stored else self.get_card(name).name
        return dict(self.stored_policies.get_index(policy_name).aliases)

    def get_policy_directory(self, ref: str) -> Path:
        """Return the directory of the policy `ref`. Raises `InvalidInputError` for a baseline."""
        if stored := self._resolve_stored(ref):
            return self.stored_policies.get_directory(*stored)
        if isinstance(entry := self._resolve_built_in(ref), ShippedPolicy):
            return entry.directory
        raise InvalidInputError(f"policy {ref!r} is a baseline, which is code and has no files")

    def read_weights(self, ref: str) -> bytes:
        """Return the safetensors weights of `ref`. Raises `InvalidInputError` if it has none."""
        path = self.get_policy_directory(ref) / WEIGHTS_FILE
        if path not in list_exportable_files(path.parent).values():
            raise InvalidInputError(f"policy {ref!r} has no weights to continue training from")
        return read_file(path)

    def export_policy(self, ref: str, suffix: str = ".onnx") -> bytes:
        """Return the content of the file of policy `ref` whose name ends in `suffix`.

        Raises:
            InvalidInputError: The policy has no such file.
            ConflictError: It is a timing plan that contains no signal times.
        """
        check_timing_export(self.get_card(ref), suffix)
        paths = list_exportable_files(self.get_policy_directory(ref))
        if suffix not in paths:
            raise InvalidInputError(
                f"policy {ref!r} exports as {' or '.join(paths)}, not {suffix!r}"
            )
        return read_file(paths[suffix])

    def set_alias(self, ref: str, alias: str) -> Card:
        """Point `alias` at the version that `ref` resolves to, and return that version's card.

        Raises:
            ConflictError: The policy is built in.
            InvalidInputError: `alias` is invalid, or the policy has too many aliases.
        """
        name = self._get_mutable_name(ref)
        return self._get_stored_card(name, self.stored_policies.set_alias(ref, alias))

    def remove_policy(self, ref: str) -> None:
        """Remove the policy, version or alias that `ref` names.

        `name` removes all versions, `name@3` one version, and `name@alias` only the alias.

        Raises:
            ConflictError: The policy is built in, or an alias points at the version.
        """
        if not self.stored_policies.get_index(split_reference(ref)[0]).versions:
            self._get_mutable_name(ref)
        self.stored_policies.remove_reference(ref)

    def check_policy_name(self, name: str) -> str:
        """Validate `name` as the name of a new policy, and return it.

        Raises:
            InvalidInputError: `name` is malformed, or belongs to a built-in policy.
        """
        if self._built_ins.find_entry(check_name("name", name)):
            raise InvalidInputError(f"name: {name!r} belongs to a built-in policy; choose another")
        return name

    def _list_policy_names(self) -> list[str]:
        return [*self._built_ins.list_names(), *self.stored_policies.list_indexes()]

    def _get_stored_card(self, name: str, version: int) -> Card:
        return self._load_card(name, version, self.stored_policies.get_signature(name, version))

    def _resolve_stored(self, ref: str) -> tuple[str, int] | None:
        """Return the name and version of `ref`, or None if nothing is stored under its name."""
        name, selector = split_reference(ref)
        index = self.stored_policies.get_index(name)
        return (name, index.resolve_version(name, selector)) if index.versions else None

    def _resolve_built_in(self, ref: str) -> Policy | ShippedPolicy:
        name, selector = split_reference(ref)
        entry = self._built_ins.find_entry(name)
        if entry is None:
            raise NotFoundError(
                describe_unknown_name("policy", name[:80], self._list_policy_names())
            )
        if selector != LATEST and ref != entry.card.ref:
            raise NotFoundError(
                f"policy {name!r} is built in, and has no version {selector[:80]!r}"
            )
        return entry

    def _get_mutable_name(self, ref: str) -> str:
        if stored := self._resolve_stored(ref):
            return stored[0]
        name = self.get_card(ref).name
        raise ConflictError(f"policy {name!r} is built in, and cannot be changed")

    def _iter_cards(self, refs: Iterable[str]) -> Iterator[Card]:
        for ref in refs:
            try:
                yield self.get_card(ref)
            except (StorageError, NotFoundError) as error:  # Damaged, or removed concurrently.
                _log.warning("%s", error)
