"""The manual's examples run, its links lead somewhere, and the package works away from its checkout."""

import inspect
import re
import runpy
import shlex
import subprocess
import sys
import warnings
import zipfile

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import ivfkit
from ivfkit.cli.main import app, run
from tests.reference import ROOT, X, run_python

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page, language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "python")], ids=lambda page: page.name)
def test_python_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "example.py").write_text(code := examples(page, "python"), "utf-8")
    if "__main__" in code:  # It starts processes, which import it again.
        subprocess.run([sys.executable, script], check=True, timeout=300)
    else:
        runpy.run_path(str(script))


def test_command_line_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("vectors.npy", X)
    np.save("queries.npy", X[:20] + 1)
    columns = {"embedding": list(X), "tenant": ["a", "b"] * 500, "year": np.arange(1000) % 10 + 2015}
    parquet.write_table(pa.table(columns), "docs.parquet")
    for line in examples(ROOT / "docs/cli.md", "sh").splitlines():
        monkeypatch.setattr(sys, "argv", shlex.split(line))
        with warnings.catch_warnings(), pytest.raises(SystemExit) as ended:
            run()
        assert not ended.value.code, line
    written = {"neighbours.csv", "recall.png", "health.png", "recent.csv", "clusters.npz", "groups.csv"}
    assert written <= {path.name for path in tmp_path.iterdir()} and len(ivfkit.open("docs")) == 500


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    links = [
        (page.parent / (file or page.name), anchor)
        for page in PAGES
        for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text("utf-8"))
    ]
    assert links and not {file for file, _ in links if not file.exists()}
    assert not {f"{file.name}#{anchor}" for file, anchor in links if anchor and anchor not in anchors(file)}


def test_every_command_and_name_is_in_the_manual():
    commands, names = (ROOT / "docs/cli.md").read_text("utf-8"), (ROOT / "docs/api.md").read_text("utf-8")
    for command in app.registered_commands:
        assert f"| `{command.name or command.callback.__name__}" in commands
    for name in (*ivfkit.__all__, *(name for name in vars(ivfkit.IVFIndex) if not name.startswith("_"))):
        assert f"`{name}" in names


def test_every_public_call_has_a_docstring():
    for public in (getattr(module, name) for module in (ivfkit, ivfkit.distributed) for name in module.__all__):
        assert public.__doc__, public
        own = [each for each in getattr(public, "__mro__", ()) if each.__module__.startswith("ivfkit")]
        for name, member in (entry for each in own for entry in vars(each).items()):
            if not name.startswith("_") and (inspect.isfunction(member) or isinstance(member, property)):
                assert member.__doc__, f"{public.__name__}.{name}"


@pytest.mark.optin
def test_a_wheel_holds_the_kernels(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "--no-deps", f"git+{ROOT.as_uri()}"], cwd=tmp_path, check=True
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path)
    code = "from ivfkit.backend.cuda import source; print(source.__file__, source.kernel_source(None, 90))"
    printed = run_python(f"import sys; sys.path.insert(0, {str(tmp_path)!r}); {code}").stdout
    assert str(tmp_path) in printed and "move_centroids" in printed
