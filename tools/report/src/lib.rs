//! Figures as text, or as one HTML page.

mod estimate;
mod page;
mod plots;
mod text;

pub use self::estimate::Estimate;
pub use self::page::Page;
pub use self::plots::Series;
pub use self::text::{aligned, number};
