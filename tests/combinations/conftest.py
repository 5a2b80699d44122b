from tests.quantization.conftest import checkpoints_folder, published  # noqa: F401 (fixtures)
