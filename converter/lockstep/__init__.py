"""Pairs weights by running both models, and proves the result. It names no framework.

Start at `porting`, which makes the runs, calls the search and proves what it finds.

1. The two runs, each a `tape`. The ONNX model's is a `probe`, made with `splitting` and `bodies`. The user's
   comes from a tracer, with help from `recording`, and `replay` runs it again with other weights.
2. `search` visits the `sites` of the user's tape in order, and `choices` keeps what it may go back to.
   `spots` says where each site's input stands in the ONNX model, by `fingerprints`.
3. At a site, the `turn` has options: from `products` (with `blueprints`, `cuts` and `permutations`),
   `lookups`, `cells` or `vectors` (with `vector_fills`), within the config's `constraints`. `inversion`
   solves for the parameters (with `elementwise`), `picking` spells an order of elements as steps, and
   `filling` holds the result.
4. `accounts` says what became of every tensor on both sides (with `advice` and `finishing`), or `refusals`
   says where the models part.
5. For several files, `parts` finds what each computes, and `merging` joins their ports.
"""

from converter.lockstep.merging import PartFile, port_parts
from converter.lockstep.parts import NoPartFits
from converter.lockstep.porting import Settings, port

__all__ = ["NoPartFits", "PartFile", "Settings", "port", "port_parts"]
