"""What `state_dict` gives for the table of a module that has moved to a GPU."""

from __future__ import annotations

from typing import Any, final

import torch

from . import _views


@final
class SavedRows(torch.Tensor):
    """A view of a table, of which `cpu()` gives a copy, as it would of torch's weight on a GPU.

    Programs keep their best model with `{key: value.cpu() for ...}`. A view would go on training.
    """

    _view: torch.Tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def over(cls, view: torch.Tensor) -> SavedRows:
        rows = view.as_subclass(cls)
        rows._view, _views.table_under[rows] = view, _views.table_of(view)
        return rows

    def cpu(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self._view.clone(*args, **kwargs)

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        result = self._view.to(*args, **kwargs)
        if result is not self._view:
            return result
        names_a_device = "device" in kwargs or (args and not isinstance(args[0], torch.dtype))
        return self.cpu() if names_a_device else self

    def detach(self) -> SavedRows:
        return self.over(self._view)

    def __get_tensor_shard__(self, index: Any) -> torch.Tensor:
        """torch.distributed.checkpoint gets the view itself, so that its `cpu()` copies nothing."""
        return self._view

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._view.__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.cpu()
