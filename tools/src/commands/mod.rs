//! One module for each subcommand.

pub mod action;
mod action_input;
pub mod activation;
pub mod batch;
pub mod namespace;
pub mod serve;

/// Which part of a list to show, and how.
#[derive(Debug, clap::Args)]
pub struct Paging {
    /// Show at most this many (up to 200)
    #[arg(long, short, default_value_t = 30)]
    limit: u32,
    /// Leave out this many first
    #[arg(long, short, default_value_t = 0)]
    skip: u32,
    /// Print the server's JSON
    #[arg(long)]
    json: bool,
}

impl Paging {
    fn query(&self) -> String {
        format!("limit={}&skip={}", self.limit, self.skip)
    }
}
