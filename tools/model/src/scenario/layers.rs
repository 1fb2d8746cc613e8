//! TOML texts that are laid over one another, and remember where each key was written.

use indexmap::IndexMap;
use toml::de::{DeTable, DeValue};
use toml::{Table, Value};

use crate::ModelError;

const MAX_NUMBER: f64 = 1e15;

#[derive(Clone, Debug, Default)]
pub(super) struct Layer {
    pub(super) table: Table,
    /// By dotted key, the latest last. Presets have none, so that blame falls on the user's text.
    places: IndexMap<String, String>,
    /// How many of those come from below the top layer that has any.
    below: usize,
}

fn joined(prefix: &str, key: &str) -> String {
    if prefix.is_empty() { key.to_owned() } else { format!("{prefix}.{key}") }
}

fn find_places(table: &DeTable<'_>, prefix: &str, found: &mut Vec<(String, usize)>) {
    for (key, value) in table {
        let path = joined(prefix, key.get_ref());
        found.push((path.clone(), key.span().start));
        if let DeValue::Table(inner) = value.get_ref() {
            find_places(inner, &path, found);
        }
    }
}

pub(super) fn overlay(base: &mut Table, top: &Table) {
    for (key, value) in top {
        match (base.get_mut(key), value) {
            (Some(Value::Table(base)), Value::Table(top)) => overlay(base, top),
            _ => drop(base.insert(key.clone(), value.clone())),
        }
    }
}

/// Each value that is not a table, by its dotted key.
pub(super) fn leaves<'a>(table: &'a Table, prefix: &str) -> Vec<(String, &'a Value)> {
    let leaves_of = |(key, value): (&String, &'a Value)| match value {
        Value::Table(inner) => leaves(inner, &joined(prefix, key)),
        _ => vec![(joined(prefix, key), value)],
    };
    table.iter().flat_map(leaves_of).collect()
}

impl Layer {
    pub(super) fn built_in(text: &str) -> Self {
        Self { table: text.parse().expect("a preset is TOML"), ..Self::default() }
    }

    pub(super) fn parse(text: &str, name: &str) -> Result<Self, ModelError> {
        let starts = Vec::from_iter(text.match_indices('\n').map(|(offset, _)| offset));
        let place =
            |offset| format!("{name}, line {}", starts.partition_point(|&at| at < offset) + 1);
        let invalid = |error: toml::de::Error| {
            ModelError::invalid(place(error.span().unwrap_or_default().start), error.message())
        };
        let mut found = Vec::new();
        find_places(DeTable::parse(text).map_err(invalid)?.get_ref(), "", &mut found);
        let places = found.into_iter().map(|(key, offset)| (key, place(offset))).collect();
        Ok(Self { table: text.parse().map_err(invalid)?, places, below: 0 })
    }

    pub(super) fn single(key: &str, value: Value, place: &str) -> Self {
        let nest = |value, part: &str| Value::Table(Table::from_iter([(part.to_owned(), value)]));
        let Value::Table(table) = key.rsplit('.').fold(value, nest) else { unreachable!() };
        Self { table, places: IndexMap::from([(key.to_owned(), place.to_owned())]), below: 0 }
    }

    pub(super) fn cover(&mut self, top: &Self) {
        overlay(&mut self.table, &top.table);
        for (key, place) in &top.places {
            self.places.shift_remove(key);
            self.places.insert(key.clone(), place.clone());
        }
        if !top.places.is_empty() {
            self.below = self.places.len() - top.places.len();
        }
    }

    /// Removes a table, and returns it as a layer of its own.
    pub(super) fn take_table(&mut self, key: &str) -> Result<Option<Self>, ModelError> {
        let table = match self.table.remove(key) {
            None => return Ok(None),
            Some(Value::Table(table)) => table,
            Some(_) => return Err(self.blame(&[key], format!("`{key}` must be a table"))),
        };
        let inner = |(path, place): (&String, &String)| {
            Some((path.strip_prefix(key)?.strip_prefix('.')?.to_owned(), place.clone()))
        };
        Ok(Some(Self { table, places: self.places.iter().filter_map(inner).collect(), below: 0 }))
    }

    pub(super) fn take_version(&mut self, known: i64) -> Result<(), ModelError> {
        match self.table.remove("version") {
            Some(found) if found != Value::Integer(known) => {
                Err(self.blame(&["version"], format!("this release reads version {known}")))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn take_text(&mut self, key: &str) -> Result<Option<String>, ModelError> {
        match self.table.remove(key) {
            None => Ok(None),
            Some(Value::String(text)) => Ok(Some(text)),
            Some(_) => Err(self.blame(&[key], format!("`{key}` must be a string"))),
        }
    }

    /// Where the first of `keys` was written, or else something in it, or else a table around it.
    pub(super) fn place_of(&self, keys: &[impl AsRef<str>]) -> String {
        let is_in = |inner: &str, outer: &str| {
            inner.strip_prefix(outer).is_some_and(|rest| rest.starts_with('.'))
        };
        let search = |fits: &dyn Fn(&str, &str) -> bool| {
            let latest = |key: &str| self.places.iter().rfind(|(written, _)| fits(written, key));
            keys.iter().find_map(|key| latest(key.as_ref()))
        };
        let on_top =
            |key: &str| self.places.get_index_of(key).is_some_and(|index| index >= self.below);
        let found = search(&|written, key| written == key && on_top(key))
            .or_else(|| search(&|written, key| written == key))
            .or_else(|| search(&|written, key| is_in(written, key)))
            .or_else(|| search(&|written, key| is_in(key, written)));
        found.map_or("the scenario".into(), |(_, place)| place.clone())
    }

    pub(super) fn blame(&self, keys: &[impl AsRef<str>], problem: String) -> ModelError {
        ModelError::Invalid { place: self.place_of(keys), problem }
    }

    pub(super) fn check_numbers(&self) -> Result<(), ModelError> {
        for (key, value) in leaves(&self.table, "") {
            let number = value.as_float().or(value.as_integer().map(|number| number as f64));
            if number.is_some_and(|number| !(0.0..=MAX_NUMBER).contains(&number)) {
                return Err(
                    self.blame(&[&key], format!("`{key}` must be from 0 to {MAX_NUMBER:e}"))
                );
            }
        }
        Ok(())
    }
}
