"""The tritonserver program inside the nvidia-pytriton wheel, run without PyTriton's proxy.

It uses the native ONNX back end if the job names its folder, and otherwise the Python back end.
"""

import os
import sys
import sysconfig
from pathlib import Path

from job import BATCH_WINDOW_MS, JOB, Model

PACKAGES = Path(sysconfig.get_path("purelib"))
TRITON = PACKAGES / "pytriton" / "tritonserver"
DATATYPES = {"tensor(float)": "TYPE_FP32", "tensor(int64)": "TYPE_INT64"}


def config(name: str) -> str:
    lines = [
        f'backend: "{"onnxruntime" if JOB.backend else "python"}"',
        f"max_batch_size: {JOB.batch}",
        f"instance_group {{ count: {JOB.workers} kind: KIND_CPU }}",
        f'parameters {{ key: "intra_op_thread_count" value {{ string_value: "{JOB.threads}" }} }}',
    ]
    if JOB.batch > 1:
        delay = 1000 * BATCH_WINDOW_MS if JOB.waits else 0
        lines.append(f"dynamic_batching {{ max_queue_delay_microseconds: {delay} }}")
    session = Model(name).session
    for kind, ports in (("input", session.get_inputs()), ("output", session.get_outputs())):
        for port in ports:
            dims = [size if isinstance(size, int) else -1 for size in port.shape[1:]]
            # Triton has no way to declare a row that is a scalar, but for this one.
            shape = f"dims: {dims}" if dims else "dims: [1] reshape { shape: [] }"
            lines.append(f'{kind} {{ name: "{port.name}" data_type: {DATATYPES[port.type]} {shape} }}')
    return "\n".join(lines)


def write_repository(folder: Path) -> None:
    for name, file in JOB.files.items():
        version = folder / name / "1"
        version.mkdir(parents=True)
        (folder / name / "config.pbtxt").write_text(config(name))
        if JOB.backend:
            (version / "model.onnx").symlink_to(file)
        else:
            (version / "model.py").symlink_to(Path(__file__).with_name("triton_model.py"))
            (version / "job.py").symlink_to(Path(__file__).with_name("job.py"))  # it ignores PYTHONPATH
    if hasattr(JOB, "ensemble"):
        (folder / "ensemble" / "1").mkdir(parents=True)
        config_text = JOB.ensemble.replace("max_batch_size: 1", f"max_batch_size: {JOB.batch}")
        (folder / "ensemble" / "config.pbtxt").write_text(config_text)


def link_native_backend(folder: Path) -> None:
    folder.mkdir()
    (folder / "onnxruntime").symlink_to(JOB.backend)


def link_python_backend(folder: Path) -> None:
    """The wheel keeps the back end apart from its stub for each Python version; Triton wants one folder."""
    stubs = TRITON / "python_backend_stubs" / sysconfig.get_python_version()
    (folder / "python").mkdir(parents=True)
    for file in (*TRITON.glob("backends/python/*.*"), *stubs.iterdir()):
        (folder / "python" / file.name).symlink_to(file.resolve())


repository, backends = Path(getattr(JOB, "repository", "repository")).resolve(), Path("backends").resolve()
write_repository(repository)
if JOB.backend:
    link_native_backend(backends)
else:
    link_python_backend(backends)
    # The stub embeds Python, and takes its packages from the first python3 on the path.
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    os.environ["LD_LIBRARY_PATH"] = (
        f"{sysconfig.get_config_var('LIBDIR')}:{PACKAGES / 'nvidia_pytriton.libs'}"
    )
os.execl(
    TRITON / "bin" / "tritonserver",
    "tritonserver",
    f"--model-repository={repository}",
    f"--backend-directory={backends}",
    f"--http-address={JOB.host}",
    f"--http-port={JOB.port}",
    f"--allow-grpc={hasattr(JOB, 'grpc')}".lower(),
    f"--grpc-address={JOB.host}",
    f"--grpc-port={JOB.spare_port}",
    "--allow-metrics=false",
    "--allow-vertex-ai=false",
    "--disable-auto-complete-config",
    "--exit-timeout-secs=5",  # the Python back end takes over 1 to free its shared memory
)
