//! `manx top`

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use crossterm::event::{self, Event, KeyCode, KeyModifiers};
use crossterm::terminal::{self, Clear, ClearType};
use crossterm::{cursor, execute, queue};
use manx_protocol::client::Client;

use super::status::{Address, fetch};
use super::tables;
use crate::client::output;

const HELP: &str = "q quits; the arrows and page keys scroll";

#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    address: Address,
    /// Seconds between updates
    #[arg(long, short = 'd', default_value = "1", value_name = "SECONDS", value_parser = interval)]
    interval: Duration,
    /// Print this many frames, one after another, and exit
    #[arg(long, short = 'n', value_name = "N")]
    count: Option<usize>,
    /// Print each frame as a line of JSON
    #[arg(long)]
    json: bool,
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.1..=3600.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("give a number from 0.1 to 3600")
}

fn frame(client: &mut Client) -> anyhow::Result<Vec<String>> {
    let status = fetch(client)?;
    let lines = [tables::summary(&status), vec![String::new()], tables::cores(&status)].concat();
    Ok(lines.iter().map(|line| output::printable(line)).collect())
}

pub fn run(options: &Options) -> anyhow::Result<()> {
    let mut client = options.address.connect()?;
    if io::stdout().is_terminal() && options.count.is_none() && !options.json {
        let _screen = Screen::enter()?;
        return watch(&mut client, options.interval);
    }
    for number in 0..options.count.unwrap_or(usize::MAX) {
        if number > 0 {
            std::thread::sleep(options.interval);
        }
        output::line(match options.json {
            true => serde_json::to_string(&fetch(&mut client)?)?,
            false => frame(&mut client)?.join("\n") + "\n",
        })?;
    }
    Ok(())
}

/// Gives the terminal back when dropped.
struct Screen;

impl Screen {
    fn enter() -> io::Result<Self> {
        terminal::enable_raw_mode()?;
        execute!(
            io::stdout(),
            terminal::EnterAlternateScreen,
            terminal::DisableLineWrap,
            cursor::Hide
        )?;
        Ok(Self)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = execute!(
            io::stdout(),
            cursor::Show,
            terminal::EnableLineWrap,
            terminal::LeaveAlternateScreen
        );
        let _ = terminal::disable_raw_mode();
    }
}

fn draw(lines: &[String]) -> io::Result<()> {
    let mut out = io::stdout().lock();
    queue!(out, cursor::MoveTo(0, 0))?;
    for line in lines {
        queue!(out, Clear(ClearType::CurrentLine))?;
        write!(out, "{line}\r\n")?;
    }
    queue!(out, Clear(ClearType::FromCursorDown))?;
    write!(out, "{HELP}")?;
    out.flush()
}

fn watch(client: &mut Client, interval: Duration) -> anyhow::Result<()> {
    let (mut lines, mut first, mut due) = (Vec::new(), 0_usize, Instant::now());
    loop {
        if Instant::now() >= due {
            (lines, due) = (frame(client)?, Instant::now() + interval);
        }
        let height = usize::from(terminal::size()?.1).saturating_sub(1).max(1);
        first = first.min(lines.len().saturating_sub(height));
        draw(&lines[first..lines.len().min(first + height)])?;
        if !event::poll(due.saturating_duration_since(Instant::now()))? {
            continue;
        }
        let Event::Key(key) = event::read()? else { continue };
        first = match key.code {
            KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
            KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return Ok(()),
            KeyCode::Up => first.saturating_sub(1),
            KeyCode::Down => first + 1,
            KeyCode::PageUp => first.saturating_sub(height),
            KeyCode::PageDown | KeyCode::Char(' ') => first + height,
            _ => first,
        };
    }
}
