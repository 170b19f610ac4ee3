"""SUMO gets the same files, whatever the encoding, paths and packaging of the upload."""

import gzip
import unicodedata

import pytest

from gyoji.core.errors import InvalidInputError
from tests.support.uploads import (
    NETWORK,
    ROUTES,
    build_configuration,
    build_scenario_files,
    build_zip,
)

PLAIN = build_scenario_files()
OS_METADATA = {
    "__MACOSX/city/._a.sumocfg": b"\0\5",
    "city/.DS_Store": b"\0",
    "city/._a.sumocfg": b"\0",
}


def encode_files(encoding, declared):
    def encode_text(text):
        body = text.split("?>")[-1]
        return f'<?xml version="1.0" encoding="{declared}"?><!-- Köln -->{body}'.encode(encoding)

    return {name: encode_text(text) for name, text in PLAIN.items()}


def build_renamed_files(reference, actual, config="a.sumocfg"):
    return {
        config: build_configuration(network=f"{reference}.net.xml", routes=f"{reference}.rou.xml"),
        f"{actual}.net.xml": NETWORK,
        f"{actual}.rou.xml": ROUTES,
    }


VARIANTS = {
    "crlf": {name: text.replace("\n", "\r\n") for name, text in PLAIN.items()},
    "bom": encode_files("utf-8-sig", "UTF-8"),
    "utf-16": encode_files("utf-16", "UTF-16"),
    "utf-16 that says utf-8": encode_files("utf-16", "UTF-8"),
    "latin-1": encode_files("latin-1", "ISO-8859-1"),
    "windows-1252": encode_files("cp1252", "windows-1252"),
    "gzip": {
        "a.sumocfg": build_configuration(network="a.net.xml.gz"),
        "a.net.xml.gz": gzip.compress(NETWORK.encode()),
        "a.rou.xml": gzip.compress(ROUTES.encode()),
    },
    "spaces": build_renamed_files("my city", "my city"),
    "percent signs": build_renamed_files("my%20city", "my city"),
    "commas": build_renamed_files("Köln, Mitte", "Köln, Mitte"),
    "decomposed accents": build_renamed_files("Köln", unicodedata.normalize("NFD", "Köln")),
    "backslashes": build_renamed_files(r"..\Data\A", "data/a", "run/a.sumocfg"),
    "a windows path": build_renamed_files(r"C:\Users\me\sumo\a", "a"),
    "a unix path": build_renamed_files("/home/me/new/a", "new/a") | {"old/a.net.xml": "<net/>"},
    "missing directories": build_renamed_files("input/a", "a"),
    "synonyms and element text": PLAIN
    | {"a.sumocfg": '<c><n v="a.net.xml"/><routes> a.rou.xml, </routes><e value="0:15:00"/></c>'},
    "a default namespace": PLAIN | {"a.rou.xml": ROUTES.replace("<routes>", '<routes xmlns="x">')},
    "a doctype": PLAIN | {"a.rou.xml": ROUTES.replace("<routes>", "<!DOCTYPE routes><routes>")},
    "an include": PLAIN
    | {"a.rou.xml": '<routes><include href="sub/b.xml"/></routes>', "sub/b.xml": ROUTES},
    "a zip": {"city.zip": build_zip(PLAIN)},
    "a zip without a name": {"upload": build_zip(PLAIN)},
    "a macos zip": {
        "city.zip": build_zip({f"city/{k}": v for k, v in PLAIN.items()} | OS_METADATA)
    },
    "a windows zip": {"CITY.ZIP": build_zip(PLAIN, "city\\")},
    "a zip with parent references": {"city.zip": build_zip(PLAIN, "../../")},
    "a zip in a zip": {"mail.zip": build_zip({"city.zip": build_zip(PLAIN), "note.txt": "Hello"})},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_encoding_and_packaging_do_not_change_the_staged_files(stage_files, variant):
    (plain, plain_files), (other, other_files) = stage_files(PLAIN), stage_files(VARIANTS[variant])
    assert other_files == plain_files
    assert other.manifest == plain.manifest


def test_a_file_matched_by_its_base_name_is_reported(stage_files):
    assert (
        "a.net.xml for input/a.net.xml"
        in stage_files(VARIANTS["missing directories"])[0].change_log.notes[0]
    )
    assert stage_files(VARIANTS["percent signs"])[0].change_log.notes == []


def test_ids_keep_every_character(stage_files):
    _, stored = stage_files(build_scenario_files('<vType id="a&amp;&lt;&quot;&#10;ü"/>'))
    assert 'id="a&#38;&#60;&#34;&#10;ü"' in stored["1.rou.xml"]


def test_a_configuration_alone_provides_the_files_in_its_directory(stage_files):
    files = build_renamed_files("in/a", "in/a") | {"other.sumocfg": build_configuration()}
    staged, _ = stage_files(files, sources=["a.sumocfg"])
    assert staged.used_files == ["in/a.net.xml", "in/a.rou.xml"]
    assert staged.change_log.list_dropped() == []


def test_several_configurations_are_listed_and_one_is_selected(stage_files):
    files = {
        "city.zip": build_zip(
            PLAIN | {"peak.sumocfg": build_configuration(end='<end value="60"/>')}
        )
    }
    with pytest.raises(InvalidInputError, match=r"config: .*a\.sumocfg.*peak\.sumocfg"):
        stage_files(files)
    with pytest.raises(InvalidInputError, match=r"'night' is not in.*peak\.sumocfg"):
        stage_files(files, "night")
    for config in ("peak", "peak.sumocfg", "city.zip/peak.sumocfg"):
        assert stage_files(files, config)[0].manifest.end_s == 60


def test_without_a_configuration_files_are_classified_by_content(import_files, run_episode):
    report = import_files(
        {
            "roads.xml": NETWORK,
            "cars.xml": ROUTES.replace("<vehicle ", '<vehicle type="car" '),
            "cars.rou.alt.xml": ROUTES,
            "types.xml": '<routes><vType id="car"/></routes>',
            "roads.nod.xml": "<nodes/>",
        }
    )
    assert report.files == ["roads.xml", "types.xml", "cars.xml"]
    assert "cars.rou.alt.xml, roads.nod.xml" in report.left_out[0]
    assert report.end_s <= 1200
    assert run_episode()["arrived"] == 60


INVALID_UPLOADS = {
    "no files": ({"notes.txt": "x"}, "neither a .sumocfg nor a network.*notes.txt"),
    "two networks": ({"a.net.xml": NETWORK, "b.net.xml": NETWORK}, "several networks"),
    "a missing file": (
        build_scenario_files(network="b.net.xml"),
        "a.sumocfg: requires 'b.net.xml'",
    ),
    "an ambiguous file": (
        build_renamed_files("a", "x/a") | {"y/a.net.xml": NETWORK},
        "any of x/a.*y/a",
    ),
    "a truncated file": (
        PLAIN | {"a.rou.xml": ROUTES[:900]},
        r"a.rou.xml: is not valid XML: line \d",
    ),
    "an empty file": (PLAIN | {"a.net.xml": ""}, "a.net.xml: is not valid XML"),
    "a truncated gzip": (
        PLAIN | {"a.rou.xml": gzip.compress(b"<routes/>")[:-9]},
        "a.rou.xml: cannot",
    ),
    "a truncated zip": ({"city.zip": build_zip(PLAIN)[:500]}, "city.zip: cannot be read"),
    "html": (PLAIN | {"a.rou.xml": "<!DOCTYPE html><html><br></html>"}, "a.rou.xml: is an HTML"),
    "a network as routes": (PLAIN | {"a.rou.xml": NETWORK}, "a.rou.xml: is a network"),
    "output as routes": (PLAIN | {"a.rou.xml": "<tripinfos/>"}, "a.rou.xml: is not a route"),
    "routes as network": (PLAIN | {"a.net.xml": ROUTES}, "a.net.xml: is not a network"),
    "an empty network": (PLAIN | {"a.net.xml": "<net></net>"}, "a.net.xml: .* no roads"),
    "an include cycle": (
        build_scenario_files('<include href="a.rou.xml"/>'),
        "a.rou.xml: includes itself",
    ),
    "a bad time": (build_scenario_files(end='<end value="7:00"/>'), "end must be seconds or H:M:S"),
    "an early end": (build_scenario_files(options='<begin value="901"/>'), "end must come after"),
    "no step": (build_scenario_files(options='<step-length value="0"/>'), "step-length must be"),
}


@pytest.mark.parametrize("fault", INVALID_UPLOADS)
def test_an_error_names_its_file(stage_files, fault):
    files, message = INVALID_UPLOADS[fault]
    with pytest.raises(InvalidInputError, match=message):
        stage_files(files)
