from pathlib import Path

import pytest

from maxent_lightning.cli import main

SHIPPED = Path(__file__).parents[2] / "configs"


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_every_config_is_copied(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    main(["configs"])
    assert contents(tmp_path / "configs") == contents(SHIPPED)


def test_an_edit_is_kept_and_named_while_a_deleted_file_comes_back(tmp_path, capsys):
    folder = tmp_path / "my configs"
    main(["configs", str(folder)])
    (folder / "gsm8k.yaml").write_text("mine")
    (folder / "math" / "base.yaml").unlink()
    capsys.readouterr()
    main(["configs", str(folder)])
    assert contents(folder) == contents(SHIPPED) | {Path("gsm8k.yaml"): b"mine"}
    kept, summary = capsys.readouterr().out.splitlines()
    assert kept.startswith(f"Kept {folder / 'gsm8k.yaml'}") and summary.startswith("Copied 1 of")


def test_a_file_in_place_of_the_folder(tmp_path, capsys):
    (tmp_path / "taken").touch()
    with pytest.raises(SystemExit, match="2"):
        main(["configs", str(tmp_path / "taken")])
    assert "Cannot write" in capsys.readouterr().err
