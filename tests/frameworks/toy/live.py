import numpy as np

from converter.mapping.target import Module
from converter.proof.live import LiveModel
from converter.proof.survey import Survey, kind_of
from tests.frameworks import tinynn

from .layout import Toy

_KINDS = {"conv": tinynn.Conv, "batch_norm": tinynn.Norm, "linear": tinynn.Dense}


class ToyModel(LiveModel):
    layout = Toy()

    def _survey(self):
        survey, modules = Survey(), dict(self.model.modules())
        for key, array in self.model.arrays().items():
            path = key.rpartition(".")[0]
            survey.add(key, array, handle=array, optional=False)
            survey.add_module(path, modules[path], lambda module: Module(kind_of(module, _KINDS)))
        return survey

    def _read(self, handle):
        return handle.data

    def _like(self, array, old):
        return array

    def _write(self, handles, values):
        for handle, value in zip(handles, values):
            handle.data = value

    def _enter_inference(self, stack):
        """It has no other mode."""

    def is_array(self, value):
        return isinstance(value, tinynn.Array)

    def _to_tensor(self, array):
        return tinynn.Array(array)

    def to_numpy(self, value):
        return np.array(value.data)
