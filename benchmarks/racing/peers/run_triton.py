"""The tritonserver program inside the nvidia-pytriton wheel, run without PyTriton's proxy."""

import os
import sys
import sysconfig
from pathlib import Path

from job import JOB, Model

PACKAGES = Path(sysconfig.get_path("purelib"))
TRITON = PACKAGES / "pytriton" / "tritonserver"
DATATYPES = {"tensor(float)": "TYPE_FP32", "tensor(int64)": "TYPE_INT64"}


def config() -> str:
    lines = [
        'backend: "python"',
        f"max_batch_size: {JOB.batch}",
        f"instance_group {{ count: {JOB.workers} kind: KIND_CPU }}",
    ]
    if JOB.batch > 1:
        lines.append("dynamic_batching {}")
    session = Model().session
    for kind, ports in (("input", session.get_inputs()), ("output", session.get_outputs())):
        for port in ports:
            dims = [size if isinstance(size, int) else -1 for size in port.shape[1:]]
            lines.append(f'{kind} {{ name: "{port.name}" data_type: {DATATYPES[port.type]} dims: {dims} }}')
    return "\n".join(lines)


def write_repository(folder: Path) -> None:
    version = folder / JOB.name / "1"
    version.mkdir(parents=True)
    (version / "model.py").symlink_to(Path(__file__).with_name("triton_model.py"))
    (version / "job.py").symlink_to(Path(__file__).with_name("job.py"))  # the back end ignores PYTHONPATH
    (folder / JOB.name / "config.pbtxt").write_text(config())


def link_backend(folder: Path) -> None:
    """The wheel keeps the back end apart from its stub for each Python version; Triton wants one folder."""
    stubs = TRITON / "python_backend_stubs" / sysconfig.get_python_version()
    (folder / "python").mkdir(parents=True)
    for file in (*TRITON.glob("backends/python/*.*"), *stubs.iterdir()):
        (folder / "python" / file.name).symlink_to(file.resolve())


repository, backends = Path("repository").resolve(), Path("backends").resolve()
write_repository(repository)
link_backend(backends)
# The stub embeds Python, and takes its packages from the first python3 on the path.
os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
os.environ["LD_LIBRARY_PATH"] = f"{sysconfig.get_config_var('LIBDIR')}:{PACKAGES / 'nvidia_pytriton.libs'}"
os.execl(
    TRITON / "bin" / "tritonserver",
    "tritonserver",
    f"--model-repository={repository}",
    f"--backend-directory={backends}",
    f"--http-address={JOB.host}",
    f"--http-port={JOB.port}",
    "--allow-grpc=false",
    "--allow-metrics=false",
    "--allow-vertex-ai=false",
    "--disable-auto-complete-config",
    "--exit-timeout-secs=1",
)
