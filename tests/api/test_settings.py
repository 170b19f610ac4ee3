import re
from pathlib import Path

import pytest

from gyoji.api.middleware import AccessControl
from gyoji.api.settings import ServerSettings
from gyoji.core.errors import ForbiddenError, InvalidInputError

ROOT = Path(__file__).parents[2]


def test_the_docs_list_every_setting_and_no_other():
    sources = "\n".join(path.read_text() for path in (ROOT / "service").rglob("*.py"))
    groups = re.findall(r"(?s)\nclass \w+\((?:BaseGyoji)?Settings\):(.*?)(?=\n\S|\Z)", sources)
    declared = {name.upper() for group in groups for name in re.findall(r"\n    (\w+): ", group)}
    assert set(re.findall(r"GYOJI_(\w+)", (ROOT / "docs/operations.md").read_text())) == declared


def test_a_proxy_name_can_be_allowed_as_host_and_origin(monkeypatch):
    monkeypatch.setenv("GYOJI_ALLOWED_HOSTS", "Traffic.example, other.example")
    access_control = AccessControl(ServerSettings.load())

    def authorize_origin(host, origin):
        access_control.authorize_request({"path": "/"}, {b"host": host, b"origin": origin})

    authorize_origin(b"traffic.example:443", b"https://traffic.example")
    authorize_origin(b"127.0.0.1:8000", b"https://other.example")
    with pytest.raises(ForbiddenError):
        authorize_origin(b"traffic.example", b"https://traffic.example.net")


def test_the_error_for_an_invalid_setting_names_it(monkeypatch):
    monkeypatch.setenv("GYOJI_MAX_ENVS", "0")
    with pytest.raises(InvalidInputError, match="max_envs"):
        ServerSettings.load()
