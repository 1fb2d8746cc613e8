//! The small functions that Composer's derived combinators are made of, and the builder's.

use std::sync::Arc;

use bytes::Bytes;
use faas_types::json;
use serde_json::value::RawValue;

use super::form::Form;
use super::value::{self, member, object};

pub(super) const PARAMS: &str = "params";
pub(super) const VALUE: &str = "value";
pub(super) const COUNT: &str = "count";

pub(super) type Variables = Vec<(Arc<str>, Bytes)>;

/// What a function can see of the variables around it.
pub(super) trait Scope {
    fn get(&self, name: &str) -> Option<Bytes>;
    fn set(&mut self, name: &str, value: Bytes);
}

#[derive(Clone, Debug)]
pub(crate) enum Builtin {
    /// Puts the parameters in a variable.
    Store(Arc<str>),
    /// Makes a variable the parameters.
    Load(Arc<str>),
    /// Adds a variable to the parameters, under its name.
    Recall(Arc<str>),
    /// `{params, result}`, from the variable `params` and the parameters.
    Retain,
    Wrap(&'static str),
    Take(&'static str),
    /// `{params, result: result.result}`
    Unwrap,
    /// `params` with the members of `result`.
    Merge,
    /// Whether the variable `count` was above zero. It goes down by one.
    CountDown,
    /// The same, but only if `result` has an error.
    CountFailure,
    /// The value at a path, or whether it equals another.
    Field(Vec<String>, Option<Box<RawValue>>),
}

fn count_down(scope: &mut impl Scope) -> bool {
    let count: Option<f64> = scope.get(COUNT).and_then(|text| serde_json::from_slice(&text).ok());
    let count = count.unwrap_or(0.0);
    scope.set(COUNT, (count - 1.0).to_string().into());
    count > 0.0
}

impl Builtin {
    /// The next parameters, which need not be an object.
    pub(super) fn apply(&self, params: Bytes, scope: &mut impl Scope, form: Form) -> Bytes {
        let result = || member(&params, "result");
        match self {
            Self::Store(name) => {
                scope.set(name, params.clone());
                params
            }
            Self::Load(name) => scope.get(name).unwrap_or(params),
            Self::Recall(name) => {
                value::assign(&params, object([(&**name, scope.get(name).as_deref())]))
            }
            Self::Retain => {
                object([(PARAMS, scope.get(PARAMS).as_deref()), ("result", Some(&*params))])
            }
            Self::Wrap(key) => object([(*key, Some(&*params))]),
            Self::Take(key) => {
                member(&params, key).map_or(params.clone(), |it| params.slice_ref(it))
            }
            Self::Unwrap => object([
                (PARAMS, member(&params, PARAMS)),
                ("result", result().and_then(|outer| member(outer, "result"))),
            ]),
            Self::Merge => value::assign(
                member(&params, PARAMS).unwrap_or(b"{}"),
                result().map_or(json::EMPTY, |it| params.slice_ref(it)),
            ),
            Self::CountDown => value::boolean(count_down(scope)),
            Self::CountFailure => value::boolean(
                result().and_then(|it| member(it, "error")).is_some() && count_down(scope),
            ),
            Self::Field(path, wanted) => {
                let found = path.iter().try_fold(&*params, |outer, key| member(outer, key));
                match wanted {
                    Some(wanted) => value::boolean(
                        form.equals(found.unwrap_or(b"null"), wanted.get().as_bytes()),
                    ),
                    None => object([(VALUE, found)]),
                }
            }
        }
    }
}

impl std::fmt::Display for Builtin {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Store(name) => write!(formatter, "store in {name}"),
            Self::Load(name) => write!(formatter, "load {name}"),
            Self::Recall(name) => write!(formatter, "add {name}"),
            Self::Retain => write!(formatter, "pair with params"),
            Self::Wrap(key) => write!(formatter, "wrap as `{key}`"),
            Self::Take(key) => write!(formatter, "take `{key}`"),
            Self::Unwrap => write!(formatter, "unwrap `result`"),
            Self::Merge => write!(formatter, "merge `result` into `params`"),
            Self::CountDown => write!(formatter, "count down"),
            Self::CountFailure => write!(formatter, "count down after an error"),
            Self::Field(path, None) => write!(formatter, "test `{}`", path.join(".")),
            Self::Field(path, Some(it)) => write!(formatter, "test `{}` == {it}", path.join(".")),
        }
    }
}
