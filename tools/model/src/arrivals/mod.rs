//! When functions were called: an Azure Functions trace of 2019 or 2021, or a list of times.

mod azure;
mod list;
mod trace;

use std::path::Path;

pub(crate) use self::azure::busiest;
pub(crate) use self::list::TIMES;
pub use self::trace::{Calls, Function, Trace};
use crate::ModelError;
use crate::sheet::Sheet;

impl Trace {
    /// A folder has the files of 2019, or one file of times.
    pub fn read(path: &Path) -> Result<Self, ModelError> {
        if !path.is_dir() {
            let sheet = Sheet::read(path)?;
            let is_counted = sheet.headings(&[azure::FUNCTION, azure::APP]).is_some();
            return if is_counted { azure::counted([Ok(sheet)]) } else { list::read(&sheet) };
        }
        let days = azure::days(path)?;
        if !days.is_empty() {
            let mut trace = azure::counted(days.iter().map(|day| Sheet::read(day)))?;
            azure::add_sizes(path, &mut trace.functions)?;
            return Ok(trace);
        }
        match &azure::files(path, azure::is_table)?[..] {
            [only] if only.is_file() => Self::read(only),
            _ => Err(ModelError::invalid(
                path.display(),
                "it has no file whose name begins with `invocations`; name one file",
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzzed_traces_that_pass_span_a_bounded_time() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let seeds = [
            "HashOwner,HashApp,HashFunction,Trigger,1,2,3\no,a,f,http,0,4,1\no,a,g,timer,1,1,1\n",
            "app;func;end_timestamp;duration\r\na;f;10,5;0,25\r\n\r\na;g;70;1\r\n",
            "2024-05-31 12:00:00\n2024-05-31T12:00:01.5Z\n",
            "date;time;duration (ms)\n5/31/24;1:02:03 PM GMT+2;1.234,5\n6/1/24;01:00;2 s\n",
            "time\n[31/May/2024:12:00:00 +0000]\nFri May 31 12:00:01 UTC 2024\n",
            "45443.50001157\n4.54435E+04\n\"45,443.6\"\n",
        ];
        manx_mutate::bytes(&seeds, |bytes| {
            std::fs::write(&file, bytes).unwrap();
            let Ok(mut trace) = Trace::read(file.path()) else { return false };
            assert!((0.0..=list::MAX_DAYS * crate::sheet::DAY_SECONDS).contains(&trace.seconds));
            trace.keep_busiest(1);
            trace.keep_minutes(2);
            true
        });
    }
}
