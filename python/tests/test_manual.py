"""The pages against the product: links, quoted files, messages, variables, settings and file formats."""

import itertools
import json
import re
from urllib.parse import unquote

import pytest
from manual import PAGES, ROOT, tokens
from support import metrics, newest_checkpoint, result

DOCS = ROOT / "docs"
SOURCE = "".join(
    path.read_text() for pattern in ("crates/*/src/**/*.rs", "python/emulator/**/*.py") for path in ROOT.glob(pattern)
)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def inline(page, kind):
    return [child for token in tokens(page) for child in token.children or [] if child.type == kind]


def local_links(page):
    addresses = (unquote(link.attrs["href"]).partition("#") for link in inline(page, "link_open"))
    return [((page.parent / path).resolve() if path else page, at) for path, _, at in addresses if "://" not in path]


def anchors(page):
    """As GitHub makes them."""
    parsed = tokens(page)
    headings = (parsed[index + 1].content for index, token in enumerate(parsed) if token.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def names_in_code_font(page):
    return {name for code in inline(page, "code_inline") for name in re.findall(r"\w+", code.content)}


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in local_links(page):
        assert target.exists() and target.is_relative_to(ROOT)
        assert not anchor or anchor in anchors(target), f"{target.name} has no #{anchor}"


def test_every_page_is_listed():
    listed = {target for index in (ROOT / "README.md", DOCS / "README.md") for target, _ in local_links(index)}
    assert set(PAGES) - listed == set()


@each_page
def test_quoted_files_are_quoted_truly(page):
    parsed = tokens(page)
    for before, block in itertools.pairwise(parsed):
        source = re.fullmatch(r"<!-- from (\S+) -->\n", before.content)
        assert source or block.info != "yaml", "a manifest is quoted from a file, where other tests check it"
        if source:
            rest = (ROOT / source[1]).read_text()
            for stretch in re.split(r"(?m)^ *(?:# )?\.\.\.\n", block.content):
                _, found, rest = rest.partition(stretch)
                assert found, f"{source[1]} lacks:\n{stretch}"


def test_the_manifests_that_are_written_by_hand_lint_clean(hpurun):
    assert json.loads(hpurun("lint", "--json", ROOT / "manifests/by-hand").stdout) == {"findings": []}


def test_the_tutorials_state_the_release_of_the_default_image(hpurun):
    manifest = hpurun("manifest", "--site=voyager", "--user=demo", "--cards=1", "--", "check").stdout
    image, release, torch = re.search(r"(vault\S+/([\d.]+)/\S+-([\d.]+):latest)", manifest).groups()
    for page in DOCS.glob("tutorials/*.md"):
        assert f"Gaudi software (SynapseAI) {release} and PyTorch {torch}." in page.read_text()
    for path in ROOT.glob("manifests/by-hand/*.yaml"):
        assert image in path.read_text()


def test_troubleshooting_quotes_what_hpurun_says():
    own = (DOCS / "guides/troubleshooting.md").read_text().split("## From other programs")[0]
    messages = re.findall(r"(?m)^\| `(.+?)` \|", own)
    assert len(messages) > 20
    assert [part for message in messages for part in message.split("...") if part.strip() not in SOURCE] == []


def test_the_variables_are_those_of_the_source():
    def variables(text):
        return set(re.findall(r"HPURUN_(?!TEST_|EMULATOR_)[A-Z_]+", text))

    assert variables((DOCS / "reference/variables.md").read_text()) == variables(SOURCE)


@pytest.mark.parametrize(
    "table", ["", "image", "cards", "nodes.gaudi", "cpu_nodes", "launcher", "volumes.home", "storage", "defaults"]
)
def test_every_site_setting_is_described(hpurun, tmp_path, table):
    (tmp_path / "site.toml").write_text(f'extends = "voyager"\n{f"{table}.no_such".lstrip(".")} = 1\n')
    refusal = hpurun("manifest", "--site=site.toml", "--cards=0", "--", "check", code=2).stderr
    settings = set(re.findall(r"`(\w+)`", refusal.split("expected")[1]))
    assert settings and settings - names_in_code_font(DOCS / "reference/site-profile.md") == set()


def test_every_field_of_a_run_folder_is_described(hpurun, tmp_path):
    hpurun("train", "--dataset=sample", "--dry-run", "--out=run")
    out = tmp_path / "run"
    names = {*result(out), *result(out)["ranks"][0], *metrics(out, "step")[0], *metrics(out, "test")[0]}
    names |= set(json.loads(hpurun("run", "--json", "true").stdout))
    names |= {path.stem for folder in (out, newest_checkpoint(out)) for path in folder.glob("[!.]*")}
    assert names - names_in_code_font(DOCS / "reference/run-folder.md") == set()
