//! libmanxflow: describe a service's datacenter tax once, as a trace, submit buffers, and get one
//! completion at the end. accel/README.md is the manual.
//!
//! ```
//! use manx_flow::{Flow, Request, Value};
//!
//! let flow = Flow::open(&["workers=1"])?;
//! flow.set_key(None, "default", &[7; 32])?;
//! let seal = flow.define("seal", &[&["serialize", "json"], &["gzip"], &["encrypt"]])?;
//! let open = flow.define("open", &[&["decrypt"], &["gunzip"], &["parse", "json"]])?;
//!
//! let message = Value::Map(vec![("id", Value::Int(7))]).pack()?;
//! let sealed = seal.run(&message, &Request { is_message: true, ..Request::default() })?;
//! let opened = open.run(sealed.data(), &Request::default())?;
//! assert_eq!(opened.get("id"), Some(Value::Int(7)));
//! # Ok::<(), manx_flow::Error>(())
//! ```

mod error;
mod flow;
mod output;
mod sys;
mod trace;
mod value;

pub use self::error::{Error, Status};
pub use self::flow::Flow;
pub use self::output::{Origin, Output};
pub use self::trace::{Framing, Request, Trace};
pub use self::value::Value;
