import orjson
import pytest

from gyoji.api.schemas.envs import BatchResult, StepResult
from gyoji.envs import wire
from gyoji.workers.env import Batch
from tests.support.toy import toy

RECORD_BY_VERSION = {
    "1": [
        ("step", "<i8", (), 0),
        ("time", "<f8", (), 8),
        ("seed", "<i8", (), 16),
        ("reward", "<f8", (2,), 24),
        ("reward_terms", "<f8", (1, 2), 40),
        ("applied_action", "<i8", (2,), 56),
        ("observation", "<f4", (2, 2), 72),
        ("action_mask", "|b1", (2, 5), 88),
        ("active", "|b1", (2,), 98),
        ("done", "|b1", (2,), 100),
        ("terminated", "|b1", (), 102),
        ("truncated", "|b1", (), 103),
    ]
}


def test_the_record_changes_only_with_the_packed_version(open_env):
    fields = open_env(toy).layout.record.fields
    actual = [(name, dtype.base.str, dtype.shape, at) for name, (dtype, at) in fields.items()]
    assert actual == RECORD_BY_VERSION[wire.PACKED_VERSION]


@pytest.mark.parametrize("schema", [StepResult, BatchResult])
def test_the_json_of_a_result_matches_its_schema(open_env, schema):
    env, action = open_env(toy, steps=1), [1, 0]
    if schema is BatchResult:
        env, action = Batch([env.task_process] * 3), [action] * 3
    for step in env.reset(1), env.step(action):
        text = wire.dump_json(wire.step_to_json(env.layout, step))
        assert schema.model_validate_json(text, strict=True).model_dump() == orjson.loads(text)
    env.close()
