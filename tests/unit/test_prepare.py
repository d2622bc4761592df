"""`gpufence pipeline prepare`, on virtual time."""

import asyncio
from types import SimpleNamespace

import pytest
import yaml

from devtools.paths import EXAMPLES
from gpufence.errors import UnhealthyError
from gpufence_cli.views.pipelines import prepare_phase


def test_it_waits_for_a_controller_that_is_at_work_and_not_for_one_that_has_died(clock):
    body, began = yaml.safe_load((EXAMPLES / "pipeline.yaml").read_text()), clock.loop.time()
    body["metadata"] |= {"namespace": "dev", "uid": "1"}

    async def get(*_):
        preparing = {"type": "Ready", "status": "False", "reason": "Preparing", "message": "Starting image."}
        return body | {
            "status": {"conditions": [preparing], "workingAt": str(min(300, clock.loop.time() - began) // 10)}
        }

    async def items(*_):
        return [body]

    async def patch(_, changes):
        for section, fields in changes.items():
            body[section] |= fields
        return body

    api = SimpleNamespace(namespace="dev", get=get, items=items, patch=patch)
    with pytest.raises(UnhealthyError, match="does not answer"):
        clock.finish(asyncio.wait_for(prepare_phase(api, phase="render", name=None, force=False, output="table"), 900))
    assert 300 < clock.loop.time() - began < 345
