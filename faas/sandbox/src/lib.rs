//! Function processes: how they start, what confines them, and what they print.
//!
//! ```text
//! server ── root interpreter ─┬─ keeper of a cell ── template (imports once) ─┬─ handler
//!                             │                                               └─ handler
//!                             ├─ keeper of a cell ── handler that imports for itself
//!                             └─ base (holds numpy) ── keeper of a cell ── …
//! ```

pub mod allocator;
pub mod archive;
mod bases;
mod cell;
mod empty_cell;
mod error;
pub mod files;
mod imports;
pub mod kinds;
mod launcher;
mod layout;
mod limits;
pub mod output;
mod probing;
mod process;
pub mod procfs;
mod protection;
mod protocol;
mod root;
mod runtimes;
mod seccomp;
mod setup;
mod template;

pub use self::cell::CellProcess;
pub use self::error::{Import, LaunchError, memory_message, timeout_message};
pub use self::launcher::Launcher;
pub use self::layout::follow;
pub use self::process::{Process, open_pidfd, take_descriptor};
pub use self::protocol::Exit;
pub use self::runtimes::SDK_FILES;
pub use self::template::Template;
