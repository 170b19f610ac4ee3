"""An upload stays in its directory and within the limits. Every target here is the test's own."""

import gzip
import socket

import pytest

from gyoji.core.errors import InvalidInputError, TooLargeError
from gyoji.core.settings import Settings
from gyoji.sumo.importing.upload import MAX_FILES, RATIO_EXEMPT_BYTES
from gyoji.workers.pool import Pool
from gyoji.workers.scenario_import import import_scenario
from tests.support.uploads import (
    NETWORK,
    ROUTES,
    TRIP,
    build_scenario_files,
    build_zip,
    run_sumo,
    write_files,
)


def create_file_writers(get_target):
    """Return a scenario with every kind of output, each written to `get_target(name)`."""
    additional = f"""
        <inductionLoop id="a" lane="N_in_0" pos="9" file="{get_target("loop")}"/>
        <e2Detector id="b" lane="N_in_0" pos="9" length="9" file="{get_target("area")}"/>
        <entryExitDetector id="c" file="{get_target("e3")}"><detEntry lane="N_in_0" pos="9"/>
            <detExit lane="N_in_0" pos="99"/></entryExitDetector>
        <instantInductionLoop id="d" lane="N_in_0" pos="9" file="{get_target("instant")}"/>
        <routeProbe id="e" edge="N_in" file="{get_target("probe")}"/>
        <laneData id="f" file="{get_target("lanes")}"/>
        <calibrator id="g" edge="N_in" pos="9" output="{get_target("calibrator")}"/>
        <include href="more.xml"/>"""
    routes = f"""
        <vType id="DEFAULT_VEHTYPE"><param key="has.ssm.device" value="true"/>
            <param key="device.ssm.file" value="{get_target("ssm")}"/></vType>{TRIP}"""
    options = f"""<summary v="{get_target("summary")}"/><fcd-output>{get_target("fcd")}</fcd-output>
        <log value="{get_target("log")}"/>"""
    network = NETWORK.replace('type="static"', 'type="actuated"').replace(
        "</tlLogic>", f'<param key="file" value="{get_target("actuated")}"/></tlLogic>'
    )
    network = network.replace("<phase ", '<phase minDur="3" maxDur="50" ')
    event = f'<timedEvent type="SaveTLSStates" source="C" dest="{get_target("states")}"/>'
    return build_scenario_files(routes, additional, options) | {
        "a.net.xml": network,
        "more.xml": event,
    }


def test_nothing_is_written_where_plain_sumo_writes(import_files, run_episode, tmp_path):
    canaries = write_files(tmp_path / "canaries", {})
    report = import_files(create_file_writers(lambda name: canaries / name))
    assert run_episode()["arrived"] == 1
    assert not list(canaries.iterdir())
    assert len(report.left_out) == 14
    run_sumo(tmp_path / "city/a.sumocfg")
    assert len(list(canaries.iterdir())) == 13


BARE_WRITERS = [
    '<timedEvent type="SaveTLSStates" source="C" dest="{}"/>',
    '<edgeData id="a" file="{}"/>',
    '<inductionLoop id="b" lane="N_in_0" pos="9" file="{}"/>',
    '<calibrator id="c" edge="N_in" pos="9" output="{}"/>',
    '<vType id="DEFAULT_VEHTYPE"><param key="has.ssm.device" value="true"/>'
    '<param key="device.ssm.file" value="{}"/></vType>',
]


def create_bare_writers(get_target):
    """Return a scenario with each writer as a file's root, the last one through an `include`."""
    files = {f"{i}.xml": text.format(get_target(str(i))) for i, text in enumerate(BARE_WRITERS)}
    names = [*list(files)[:-1], "include.xml"]
    files["include.xml"] = f'<include href="{len(BARE_WRITERS) - 1}.xml"/>'
    return (
        build_scenario_files(TRIP, options=f'<additional-files value="{",".join(names)}"/>') | files
    )


def test_a_root_element_writes_no_file(import_files, run_episode, tmp_path):
    canaries = write_files(tmp_path / "canaries", {})
    import_files(create_bare_writers(lambda name: canaries / name))
    assert run_episode()["arrived"] == 1
    assert not list(canaries.iterdir())
    run_sumo(tmp_path / "city/a.sumocfg")
    assert len(list(canaries.iterdir())) == len(BARE_WRITERS)


@pytest.mark.parametrize("create_files", [create_file_writers, create_bare_writers])
def test_no_socket_is_opened(import_files, run_episode, create_files):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        import_files(create_files(lambda _: address))
        assert run_episode()["arrived"] == 1
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_platooning_parameter_is_refused(stage_files):
    trip = TRIP.replace("/>", '><param key="carFollowModel.ccds" value="9"/></trip>')
    with pytest.raises(InvalidInputError, match=r"a\.rou\.xml: .*carFollowModel\.ccds.*CACC"):
        stage_files(build_scenario_files(trip))


@pytest.mark.parametrize(
    "create_files",
    [
        lambda path: build_scenario_files(f'<include href="{path}"/>'),
        lambda path: build_scenario_files(f'<include href="../../{path.name}"/>'),
        lambda path: build_scenario_files(f'<include href="%2e%2e/%2e%2e/{path.name}"/>'),
        lambda path: build_scenario_files(additional=f'<variableSpeedSign id="s" file="{path}"/>'),
        lambda path: build_scenario_files(additional=f'<calibrator id="c" file="{path}"/>'),
        lambda path: build_scenario_files(options=f'<weights value="{path}"/>'),
        lambda path: build_scenario_files(network=path),
    ],
)
def test_a_file_outside_the_upload_is_not_read(stage_files, tmp_path, create_files):
    canary = write_files(tmp_path, {"canary.xml": ROUTES}) / "canary.xml"
    with pytest.raises(InvalidInputError, match="not in the upload"):
        stage_files(create_files(canary))


def test_a_link_is_not_followed_out_of_the_directory(import_files, tmp_path):
    directory = write_files(tmp_path / "linked", build_scenario_files('<include href="link.xml"/>'))
    (directory / "link.xml").symlink_to(
        write_files(tmp_path, {"canary.xml": ROUTES}) / "canary.xml"
    )
    with pytest.raises(InvalidInputError, match="not in the upload"):
        import_files(directory)


def test_no_path_is_left_in_the_stored_files(stage_files, tmp_path):
    path = tmp_path / "canary"
    routes = f"""<vType id="t" imgFile="{path}" emissionClass="PHEMlight/../..{path}">
        <param key="device.toc.file" value="{path}"/><param key="has.ssm.device" value="true"/>
        <param key="owner" value="kept"/></vType>
        <vType id="u" emissionClass="HBEFA4/PC_petrol_Euro-4" maxAccelProfile="1,2"/>"""
    additional = f'<edgeData edgesFile="{path}"/><x:rerouter xmlns:x="x" file="{path}"/>'
    network = NETWORK.replace('projParameter="!"', f'projParameter="+proj=utm +nadgrids={path}"')
    _, stored = stage_files(build_scenario_files(routes, additional) | {"a.net.xml": network})
    text = "".join(stored.values())
    assert "canary" not in text
    assert "ssm" not in text
    assert all(kept in text for kept in ("kept", "HBEFA4/PC_petrol_Euro-4", "maxAccelProfile"))


def test_an_ordinary_projection_is_kept(stage_files):
    utm = 'projParameter="+proj=utm +zone=32 +ellps=WGS84 +datum=WGS84 +units=m +no_defs"'
    _, stored = stage_files(
        build_scenario_files() | {"a.net.xml": NETWORK.replace('projParameter="!"', utm)}
    )
    assert utm in stored["0.net.xml"]


def test_entities_are_refused(stage_files, tmp_path):
    canary = write_files(tmp_path, {"canary.xml": TRIP}) / "canary.xml"
    nested_entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))
    for entities in (f'<!ENTITY e9 SYSTEM "{canary}">', f'<!ENTITY e0 "ha">{nested_entities}'):
        routes = f"<!DOCTYPE routes [{entities}]><routes>&e9;</routes>"
        with pytest.raises(InvalidInputError, match=r"a\.rou\.xml: .* entit"):
            stage_files(build_scenario_files() | {"a.rou.xml": routes})


def test_options_that_break_reproducibility_or_open_a_port_are_dropped(stage_files):
    dropped = {"random": "true", "seed": 1, "routing-threads": 4}
    dropped |= {"remote-port": 0, "threads": 2, "max-num-teleports": 1}
    options = "".join(f'<{name} value="{value}"/>' for name, value in dropped.items())
    staged, _ = stage_files(
        build_scenario_files(options=options + '<time-to-teleport value="120"/>')
    )
    assert staged.manifest.options == {"time-to-teleport": "120"}
    assert len(staged.change_log.list_dropped()) == len(dropped)


def test_an_option_cannot_reveal_the_environment(stage_files):
    with pytest.raises(InvalidInputError, match="must be a plain value"):
        stage_files(build_scenario_files(options='<collision.action value="${CANARY}"/>'))


WHITESPACE = b" " * (RATIO_EXEMPT_BYTES + 1)
TOO_LARGE = {
    "a zip bomb": lambda: {"a.zip": build_zip({"a.net.xml": WHITESPACE})},
    "a gzip bomb": lambda: build_scenario_files() | {"a.rou.xml": gzip.compress(WHITESPACE)},
    "deep zips": lambda: {
        "a.zip": build_zip({"b.zip": build_zip({"c.zip": build_zip({"d.zip": b""})})})
    },
    "many files": lambda: {"a.zip": build_zip({f"{n}.x": "" for n in range(MAX_FILES)})},
    "an include bomb": lambda: (
        build_scenario_files('<include href="0"/>')
        | {str(n): "<a>" + f'<include href="{n + 1}"/>' * 10 + "</a>" for n in range(9)}
        | {"9": "<a/>"}
    ),
    "a file included repeatedly": lambda: (
        build_scenario_files('<include href="b.xml"/>' * 20)
        | {"b.xml": f"<a>{' ' * (4 << 20)}</a>"}
    ),
    "a huge flow": lambda: build_scenario_files('<flow id="f" end="9" number="2000000000"/>'),
    "a huge scale": lambda: build_scenario_files(options='<scale value="1e9"/>'),
}


@pytest.mark.parametrize("case", TOO_LARGE)
def test_an_upload_that_exceeds_a_limit_is_refused(stage_files, case):
    with pytest.raises(TooLargeError):
        stage_files(TOO_LARGE[case]())


def test_a_dry_run_that_exceeds_the_timeout_is_refused(catalog, tmp_path):
    flow = '<flow id="f" from="N_in" to="S_out" period="0.1"/>'
    directory = write_files(
        tmp_path / "long", build_scenario_files(flow, end='<end value="600000"/>')
    )
    with Pool(Settings()) as pool:
        pool.spawn_worker().close()  # The pool's start-up must not count toward the timeout.
        pool.settings = Settings(load_timeout_s=1)
        with pytest.raises(TooLargeError, match="GYOJI_LOAD_TIMEOUT_S"):
            import_scenario(pool, catalog, "long", [directory])
    assert catalog.uploads.list_ids() == []
