"""fetch_uv.py VERSION TARGET: extracts the uv executable from its wheel on PyPI, for a Python that has no pip."""

import hashlib
import io
import platform
import re
import sys
import zipfile
from pathlib import Path
from urllib.parse import urljoin
from urllib.request import urlopen

INDEX = "https://pypi.org/simple/uv/"

version, target = re.escape(sys.argv[1]), Path(sys.argv[2])
wheel = rf'href="([^"#]*uv-{version}-py3-none-manylinux[^"#]*{platform.machine()}[^"#]*\.whl)#sha256=(\w+)"'
link, digest = re.findall(wheel, urlopen(INDEX).read().decode())[0]
content = urlopen(urljoin(INDEX, link)).read()
if hashlib.sha256(content).hexdigest() != digest:
    sys.exit("the download of uv has the wrong checksum: run again")
with zipfile.ZipFile(io.BytesIO(content)) as archive:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(archive.read(next(name for name in archive.namelist() if name.endswith("/scripts/uv"))))
    target.chmod(0o755)
