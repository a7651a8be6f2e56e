"""Datasets, the order of their samples, and loading them."""

from torchbucket.data._classes import label_table, look_alikes
from torchbucket.data._dataset import ObjectDataset
from torchbucket.data._inspection import Inspection, inspect
from torchbucket.data._item import Item
from torchbucket.data._mixture import mix
from torchbucket.data._stacks import has_lanes, is_mixture, readable, resolve
from torchbucket.data.formats._archives import ARCHIVES
from torchbucket.data.formats._csv_rows import CsvRows
from torchbucket.data.formats._format import Chunk, Format
from torchbucket.data.formats._table_formats import Table, read_table
from torchbucket.data.formats._table_labels import Labels
from torchbucket.data.formats._tables import index_table
from torchbucket.data.images._decoder import ImageDecoder
from torchbucket.data.images._fields import IMAGE_EXTENSIONS, picture_and_label, picture_in
from torchbucket.data.images._opening import open_image
from torchbucket.data.lanes._lane import Origin
from torchbucket.data.lanes._sources import tokens_a_sample
from torchbucket.data.loading._bad_samples import BAD_SAMPLE, sample_failure
from torchbucket.data.loading._loader import Loader
from torchbucket.data.loading._origins import origins_at
from torchbucket.data.loading._read_ahead import prefetch
from torchbucket.data.loading._samples import read_in_order, read_sample
from torchbucket.data.loading._steering import (
    cursor_of,
    divide_evenly,
    follow_order,
    index_batches,
    is_at_end,
    order_of,
    place_cursor,
    plan_of,
    position_after,
    read_again,
    size_of_epoch,
    state_at,
)
from torchbucket.data.loading._stream import ObjectStream, loader_like
from torchbucket.data.loading._torch_batches import ReadTogether
from torchbucket.data.loading._workers import stop_workers
from torchbucket.data.manifest._compression import refuse_compressed
from torchbucket.data.manifest._finding import find_objects
from torchbucket.data.manifest._indexing import MANIFEST_NAME, index_objects, index_string_prefix
from torchbucket.data.order._cursor import Cursor
from torchbucket.data.order._fingerprint import digests_in, fingerprint, tokenizers_of
from torchbucket.data.order._permutation import permute
from torchbucket.data.order._position_splits import parts_in, redraw_by_position, was_redrawn
from torchbucket.data.order._sample_names import Named, named_samples
from torchbucket.data.order._samplers import drawn_from, for_all_ranks
from torchbucket.data.order._splits import (
    Digests,
    draws_of,
    even_draws,
    name_digests,
    rows_by_position,
)
from torchbucket.data.order._windows import Rows
from torchbucket.data.packing._pack import pack
from torchbucket.data.packing._tokenizing import text_of
from torchbucket.data.packing._with_length import held, with_length
