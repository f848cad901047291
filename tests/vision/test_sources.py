"""Where an image may come from, and what it may be. All connections go to this file's own hosts."""

import asyncio
import os
import socket
from types import SimpleNamespace

import aiohttp
import pytest
from PIL import Image

from image_host import ImageHost
from splitserve.errors import OptionError
from splitserve.frontend.errors import BadRequestError
from splitserve.frontend.images.addresses import is_public
from splitserve.frontend.images.download import download
from splitserve.frontend.images.errors import ImageError
from splitserve.frontend.images.files import open_image
from splitserve.frontend.images.given import GivenImage
from splitserve.frontend.images.loader import ImageLoader
from splitserve.options import FrontendOptions
from tiny_vision import base64_of, data_url, file_of, noise_image

IMAGE = noise_image(40, 30)
PNG = file_of(IMAGE)


def fetch(url, *hosts, **options):
    options = {"allowed_media_hosts": tuple(host.place for host in hosts), "image_fetch_timeout": 120} | options
    return asyncio.run(download(url, FrontendOptions(**options)))


@pytest.fixture
def host():
    with ImageHost(PNG) as host:
        yield host


def test_only_addresses_of_the_internet_are_public():
    private = """
        127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.169.254 100.64.0.1 100.100.100.200 168.63.129.16
        192.0.0.192 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 fe80::1%eth0 fd00:ec2::254 fec0::1 ff0e::1
        ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1 2002:a00:1:: 2001::1 2001:db8::1
    """
    public = ["93.184.216.34", "172.32.0.1", "2606:2800:220:1::1", "64:ff9b::93.184.216.34"]
    assert list(filter(is_public, private.split() + public)) == public


@pytest.mark.parametrize(
    "name", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "2130706433", "0x7f.1", "a@127.0.0.1"]
)
def test_by_default_no_name_of_a_private_address_is_connected_to(host, name):
    with pytest.raises(ImageError):
        fetch(f"http://{name}:{host.server_port}/image")
    assert host.num_connections == 0


def test_by_default_each_connection_is_judged_so_a_host_cannot_change_its_address(host, monkeypatch):
    verdicts = iter([True, False])
    monkeypatch.setattr("splitserve.frontend.images.download.is_public", lambda address: next(verdicts))
    with pytest.raises(ImageError, match="not public"):
        fetch(f"{host.url}/redirect?/image")
    assert host.num_connections == 1


def test_a_refusal_does_not_tell_whether_a_private_name_exists(host, monkeypatch):
    def look_up(name, port, *_, **__):
        if name != "known.test":
            raise socket.gaierror(socket.EAI_NONAME, "no such name")
        return [(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", ("127.0.0.1", port))]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr("aiohttp.connector.DefaultResolver", aiohttp.ThreadedResolver)
    for name in ("known.test", "unknown.test"):
        with pytest.raises(ImageError, match="unknown or not public"):
            fetch(f"http://{name}:{host.server_port}/image")
    assert host.num_connections == 0


def test_an_allowed_host_may_redirect_to_another(host):
    with ImageHost(b"") as first:
        assert fetch(f"{first.url}/redirect?{host.url}/image", first, host) == PNG


@pytest.mark.parametrize(
    ("path", "options", "problem"),
    [
        ("/loop", {}, "redirects more than 5 times"),
        ("/redirect?file:///image.png", {}, "not HTTP"),
        ("/missing", {}, "status 404"),
        ("/image", {"max_image_bytes": len(PNG) - 1}, "--max-image-bytes"),
        ("/drip", {"image_fetch_timeout": 0.2}, "within 0.2 s"),
    ],
)
def test_a_host_that_misbehaves_is_named_as_the_cause(host, path, options, problem):
    with pytest.raises(ImageError, match=problem):
        fetch(host.url + path, host, **options)


@pytest.mark.parametrize("host", ["http://a.example", "*.example", "a.example/images", "a.example:port"])
def test_an_allowed_host_is_only_a_name_and_a_port(host):
    with pytest.raises(OptionError, match="not like HOST"):
        FrontendOptions(allowed_media_hosts=(host,))


def test_files_come_only_from_within_the_allowed_folder(tmp_path):
    (folder := tmp_path / "allowed").mkdir()
    for path in (folder / "a b.png", tmp_path / "allowed-not.png"):
        path.write_bytes(PNG)
    (folder / "link.png").symlink_to(tmp_path / "allowed-not.png")
    os.mkfifo(folder / "pipe.png")
    options = FrontendOptions(allowed_local_media_path=str(folder))
    for name in ("a b.png", str(folder / "a b.png"), (folder / "a b.png").as_uri()):
        assert open_image(name, options).tobytes() == IMAGE.tobytes()
    for name in ("../allowed-not.png", f"{folder}-not.png", "link.png", "pipe.png", "none.png", ".", "a\0.png"):
        with pytest.raises(ImageError, match="not a readable file within"):
            open_image(name, options)
    with pytest.raises(ImageError, match="not a readable file within"):
        open_image("a/../" * 1000 + "a b.png", options)


def test_a_jpeg_may_be_progressive_but_not_have_scans_without_end():
    jpeg = file_of(IMAGE, "JPEG", progressive=True)
    assert open_image(jpeg, FrontendOptions()).size == (40, 30)
    last_scan = jpeg[jpeg.rindex(b"\xff\xda") : -2]
    with pytest.raises(ImageError, match="more than 100 scans"):
        open_image(jpeg[:-2] + last_scan * 100 + jpeg[-2:], FrontendOptions())


def test_base64_needs_no_header_and_a_photo_is_turned_upright():
    for source in (data_url(IMAGE), base64_of(IMAGE), base64_of(IMAGE, "JPEG"), base64_of(IMAGE, "WEBP")):
        assert open_image(source, FrontendOptions()).size == (40, 30)
    exif = Image.Exif()
    exif[0x0112] = 6
    assert open_image(file_of(IMAGE, "JPEG", exif=exif), FrontendOptions()).size == (30, 40)


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        (PNG[:200], "damaged"),
        (b"", "not an image"),
        (file_of(IMAGE, "TIFF"), "not an image in one of these formats"),
        (file_of(Image.new("1", (6000, 6000)))[:100], "6000 by 6000 pixels are more than"),
        (Image.new("1", (1000, 2)), "200 times the other"),
        ("data:image/png,a", "must be like data:"),
        ("not base64!", "not valid base64"),
        ("ftp://localhost/a.png", "ftp: URLs are not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_usable_image_is_refused_with_the_cause(source, problem):
    with pytest.raises(ImageError, match=problem):
        open_image(source, FrontendOptions())


def test_gemma_3_refuses_an_image_by_name_before_it_is_fetched(host):
    query = SimpleNamespace(images=(GivenImage("image_data", f"{host.url}/image"),))
    options = FrontendOptions(allowed_media_hosts=(host.place,))
    model = SimpleNamespace(image_processor=None, info=SimpleNamespace(model_type="gemma3"), options=options)
    with pytest.raises(BadRequestError, match="takes no images: of Gemma 3, only the language model"):
        asyncio.run(ImageLoader().load([query], model, limits_totals=True))
    assert host.num_connections == 0
