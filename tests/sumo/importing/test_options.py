"""Every option of SUMO is kept, refused, or dropped because it cannot change the traffic."""

import subprocess
from xml.etree import ElementTree

import pytest

from gyoji.core.errors import InvalidInputError
from gyoji.sumo.engine import find_executable
from gyoji.sumo.importing.configuration import FILE_OPTIONS, RESTRICTED_OPTIONS, read_option_names
from tests.support.uploads import build_scenario_files

KEPT = read_option_names("options.txt")
DROPPED = read_option_names("dropped_options.txt")


@pytest.fixture(scope="module")
def sumo_options(tmp_path_factory):
    template = tmp_path_factory.mktemp("options") / "template.xml"
    subprocess.run([find_executable("sumo"), "--save-template", template], check=True)
    return list(ElementTree.parse(template).iterfind("*/*"))


def get_names(option):
    return {option.tag, *option.get("synonymes", "").split()}


def test_every_option_and_its_synonyms_are_in_exactly_one_class(sumo_options):
    files = {name for names in FILE_OPTIONS.values() for name in names}
    classes = [files, set(KEPT), set(DROPPED), RESTRICTED_OPTIONS.keys() - KEPT.keys()]
    for option in sumo_options:
        assert sum(get_names(option) <= names for names in classes) == 1, option.tag
    assert sum(map(len, classes)) == sum(len(get_names(option)) for option in sumo_options)


def test_a_kept_option_has_its_long_name_and_names_no_file(sumo_options):
    for option in (option for option in sumo_options if option.tag in KEPT):
        assert {KEPT[name] for name in get_names(option)} == {option.tag}
        assert option.get("type") != "FILE"
        assert not any(word in option.tag for word in ("file", "output", "threads"))


@pytest.mark.parametrize(
    ("option", "value", "advice"),
    [
        ("mesosim", "true", "remove the option"),
        ("mesosim", "X", "remove the option"),
        ("load-state", "state.xml", "set begin"),
        ("pedestrian.model", "jupedsim", "striping"),
        ("device.fcd-replay.file", "fcd.xml", "route file"),
        ("step-lenght", "0.5", "did you mean 'step-length'"),
    ],
)
def test_an_unsupported_option_is_refused_by_name(stage_files, option, value, advice):
    with pytest.raises(InvalidInputError, match=rf"^a\.sumocfg: .*{option}.*{advice}"):
        stage_files(build_scenario_files(options=f'<{option} value="{value}"/>'))


def test_a_configuration_with_every_default_is_accepted(stage_files, sumo_options):
    defaults = "".join(
        f'<{option.tag} value="{option.get("value")}"/>'
        for option in sumo_options
        if option.tag != "end"
    )
    staged, _ = stage_files(build_scenario_files(options=defaults))
    assert staged.manifest.options["pedestrian.model"] == "striping"
    assert "mesosim" not in staged.manifest.options


def test_synchronized_rerouting_is_kept(stage_files):
    staged, _ = stage_files(
        build_scenario_files(options='<device.rerouting.synchronize value="true"/>')
    )
    assert staged.manifest.options == {"device.rerouting.synchronize": "true"}
