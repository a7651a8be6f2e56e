"""Bytes at a URI. Nothing here imports torch."""

from torchbucket._util.platform_job import is_platform_job
from torchbucket.storage._buckets import list_buckets
from torchbucket.storage._budget import PrefetchWindow
from torchbucket.storage._buffers import allocate, populate
from torchbucket.storage._config import Credentials, StoreConfig
from torchbucket.storage._connect import connect
from torchbucket.storage._doctor import examine
from torchbucket.storage._patterns import Glob, expanded, is_pattern
from torchbucket.storage._providers import bucket_schemes
from torchbucket.storage._queries import known_queries
from torchbucket.storage._selection import Patterns, Selection, glob_expression, is_folder_marker
from torchbucket.storage._store import ObjectInfo, Page, Store, Upload, content_tag, seconds_of
from torchbucket.storage._trees import file_at, is_folder, remove_tree
from torchbucket.storage._uri import Location, Uri, as_folder, bare_scheme, is_in_bucket, parse_uri
from torchbucket.storage.backends._local import partial_path, translated
from torchbucket.storage.backends._remote import RemoteStore
from torchbucket.storage.copying._atomic_file import Destination, safe_name
from torchbucket.storage.copying._copy import Copying, CopyResult, copy
from torchbucket.storage.copying._moxing import MoxingStore, connect_to_copy
from torchbucket.storage.copying._stamps import CLOCK_TICK_S, stamp_of, stamped_time_ns
from torchbucket.storage.copying._transfer import File
from torchbucket.storage.gathering._helper import Helper
from torchbucket.storage.gathering._pieces import Piece, PlannedPart
from torchbucket.storage.gathering._sending import Sent, write_pieces
from torchbucket.storage.http._futures import Future, run, run_all, settle
from torchbucket.storage.http._messages import Op
from torchbucket.storage.io._open import open
from torchbucket.storage.io._reader import BLOCK, Reader
from torchbucket.storage.io._scatter import Target, scatter
from torchbucket.storage.io._spans import Span, read_spans
from torchbucket.storage.io._writer import Writer, errors_under_way
