//! What a daemon tells systemd. Without systemd, none of it does anything.

use std::time::Duration;

use sd_notify::NotifyState;

fn notify(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(false, &[state]) {
        tracing::debug!("cannot notify the service manager: {error}");
    }
}

pub fn say_ready() {
    notify(NotifyState::Ready);
}

pub fn say_stopping() {
    notify(NotifyState::Stopping);
}

pub fn say_alive() {
    notify(NotifyState::Watchdog);
}

/// How often to call [`say_alive`], if a watchdog is set.
pub fn heartbeat_interval() -> Option<Duration> {
    let mut limit_us = 0;
    sd_notify::watchdog_enabled(false, &mut limit_us).then(|| Duration::from_micros(limit_us / 4))
}
