"""Manifest, order, datasets and loader."""

from torchbucket.data._classes import look_alikes
from torchbucket.data._dataset import ObjectDataset
from torchbucket.data._item import Item
from torchbucket.data._stacks import resolve
from torchbucket.data.formats._format import Chunk, Format
from torchbucket.data.formats._images import open_image
from torchbucket.data.loading._bad_samples import BAD_SAMPLE
from torchbucket.data.loading._loader import (
    Loader,
    cursor_of,
    divide_evenly,
    follow_order,
    index_batches,
    order_of,
    place_cursor,
    read_again,
)
from torchbucket.data.loading._read_ahead import prefetch
from torchbucket.data.loading._samples import read_in_order, read_sample
from torchbucket.data.loading._stream import ObjectStream, loader_like
from torchbucket.data.loading._torch_batches import ReadTogether
from torchbucket.data.loading._workers import start_workers, stop_workers
from torchbucket.data.manifest._finding import find_objects
from torchbucket.data.manifest._indexing import MANIFEST_NAME, index_objects, index_string_prefix
from torchbucket.data.order._cursor import Cursor
from torchbucket.data.order._fingerprint import fingerprint
from torchbucket.data.order._permutation import permute
from torchbucket.data.order._position_splits import parts_in, redraw_by_position, was_redrawn
from torchbucket.data.order._sample_names import Named, named_samples
from torchbucket.data.order._splits import Digests, Rows, draws_of, name_digests, rows_by_position
