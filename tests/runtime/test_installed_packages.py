"""Installed files are a library's or the user's by their metadata, wherever they lie."""

import json

import pytest

from fitprobe.runtime.libraries import describe_library_file
from fitprobe.runtime.user_code import is_user_file


def install_package(directory, name, url, installer="pip"):
    (metadata := directory / f"{name}-1.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    (metadata / "RECORD").write_text(f"{name}/train.py,,\n")
    (metadata / "INSTALLER").write_text(f"{installer}\n")
    if url:
        (metadata / "direct_url.json").write_text(json.dumps({"url": url}))
    return metadata


@pytest.mark.parametrize(
    ("directory_name", "url", "installer", "is_user"),
    [
        ("site-packages", None, "pip", False),
        ("vendor", None, "pip", False),
        ("site-packages", "file:///src/shop", "pip", True),
        ("site-packages", "file:///src/shop-1-py3-none-any.whl", "uv", True),
        ("site-packages", "file:///src/shop-1-cp314-cp314-linux_x86_64.whl", "pip", False),
        ("site-packages", "file:///build/work", "conda", False),
        ("site-packages", "https://example.org/shop.git", "pip", False),
    ],
)
def test_installed_file_is_classified_by_its_origin(tmp_path, monkeypatch, directory_name, url, installer, is_user):
    metadata = install_package(tmp_path / directory_name, "shop", url, installer)
    monkeypatch.syspath_prepend(metadata.parent)
    filename = str(metadata.parent / "shop" / "train.py")
    assert is_user_file(filename) == is_user
    assert is_user or describe_library_file(filename).file == "shop/train.py"
    assert is_user_file(str(tmp_path / "vendor" / "shop_script.py"))


def test_pure_wheel_among_the_downloads_for_an_offline_installation_is_a_library(tmp_path):
    directory = tmp_path / "site-packages"
    install_package(directory, "kernels", "file:///downloads/kernels-1-cp314-cp314-linux_x86_64.whl")
    install_package(directory, "layers", "file:///downloads/layers-1-py3-none-any.whl")
    install_package(directory, "shop", "file:///src/dist/shop-1-py3-none-any.whl")
    assert [is_user_file(str(directory / name / "train.py")) for name in ("layers", "shop")] == [False, True]
