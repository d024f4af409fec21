"""The Python and the links that the README and the manual show."""

import re
import sys

import pytest
from helpers import TESTS


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_manuals_python_runs_as_typed(data, tmp_path, page, monkeypatch):
    (tmp_path / "checkpoints/demo").mkdir(parents=True)
    for name in ("DATA", "checkpoints/demo/data"):
        (tmp_path / name).symlink_to(data)
    blocks = re.findall(r"```python\n(.*?)```", (TESTS.parent / page).read_text(encoding="utf-8"), re.S)
    monkeypatch.setitem(sys.modules, "notebook", notebook := type(sys)("notebook"))
    exec("\n".join(blocks), vars(notebook))
    assert notebook.model.card.history.rows
    if page != "README.md":
        assert notebook.logits.shape == (2, 7)
        assert {file.name for file in tmp_path.glob("*.onnx")} == {"own_fea.onnx", "own_fusion.onnx", "own_data.onnx"}


def test_each_link_leads_to_a_file_and_a_heading():
    for page in (*TESTS.parent.glob("*.md"), *TESTS.parent.glob("docs/*.md")):
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], (
                page,
                anchor,
            )
