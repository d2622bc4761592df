"""What a command says when admission does not answer."""

import asyncio
from unittest.mock import Mock

import pytest

from gpufence_cli.enforcement import warn_unless_enforced


@pytest.mark.looptime
async def test_a_command_does_not_wait_for_the_api_server_to_give_up_on_a_webhook(capsys):
    async def request(method, path, *_, **__):
        return await asyncio.Future() if path.endswith("/pods") else {"status": {"allowed": True}}

    await asyncio.wait_for(warn_unless_enforced(Mock(request=request), "dev"), timeout=5)
    assert "does not answer" in capsys.readouterr().err
