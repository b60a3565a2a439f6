import pytest

from ortbridge._runtime import installation


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a new folder with these distributions first on the path."""

    def into(folder, **versions):
        for name, version in versions.items():
            (info := tmp_path / folder / f"{name}-{version}.dist-info").mkdir(parents=True)
            (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path / folder)

    monkeypatch.setattr(installation, "installed_runtimes", installation.installed_runtimes.__wrapped__)
    return into


def test_runtimes_in_one_folder_are_a_mixed_installation(install):
    install("site", onnxruntime="1.30", onnxruntime_gpu="1.29")
    install("ahead", onnxruntime_ep_webgpu="0.4")
    assert "onnxruntime 1.30 and onnxruntime-gpu 1.29 overwrite" in installation.conflict_note()


def test_a_runtime_that_only_hides_another_is_not(install):
    install("site", onnxruntime="1.30")
    install("ahead", onnxruntime_openvino="1.24")
    assert installation.installed_runtimes() == {"onnxruntime-openvino": "1.24"}
    assert not installation.conflict_note()
