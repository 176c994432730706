//! The doctor's findings. A warning or a failure cannot be made without its fix.

use std::fmt::Display;
use std::io::{self, Write};

use serde_json::{Value, json};

use crate::text::{escape, wrap};

/// With the two columns before it, a line fits a terminal of 100.
const TEXT_WIDTH: usize = 78;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Level {
    /// It works, and could be faster.
    Note,
    /// It will fail under load, or for another address.
    Warning,
    /// It rules out what was asked about.
    Failure,
}

#[derive(Debug)]
struct Finding {
    check: &'static str,
    text: String,
    flaw: Option<(Level, String)>,
}

impl Finding {
    fn level(&self) -> &'static str {
        match self.flaw {
            None => "ok",
            Some((Level::Note, _)) => "note",
            Some((Level::Warning, _)) => "warn",
            Some((Level::Failure, _)) => "fail",
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Report {
    findings: Vec<Finding>,
    verdict: String,
}

impl Report {
    pub(super) fn ok(&mut self, check: &'static str, text: impl Display) {
        self.findings.push(Finding { check, text: text.to_string(), flaw: None });
    }

    pub(super) fn flaw(
        &mut self,
        level: Level,
        check: &'static str,
        text: impl Display,
        fix: impl Display,
    ) {
        let flaw = Some((level, fix.to_string()));
        self.findings.push(Finding { check, text: text.to_string(), flaw });
    }

    pub(super) fn append(&mut self, other: Self) {
        self.findings.extend(other.findings);
    }

    /// Turns failures into warnings.
    pub(super) fn soften(&mut self) {
        for (level, _) in self.findings.iter_mut().filter_map(|finding| finding.flaw.as_mut()) {
            if *level == Level::Failure {
                *level = Level::Warning;
            }
        }
    }

    pub(super) fn has_failed(&self) -> bool {
        self.findings.iter().any(|finding| matches!(finding.flaw, Some((Level::Failure, _))))
    }

    pub(super) fn conclude(self, verdict: String) -> Self {
        Self { verdict, ..self }
    }

    pub(super) fn print(&self, out: &mut impl Write) -> io::Result<()> {
        for finding in &self.findings {
            let mut columns = (finding.level(), finding.check);
            let fix = finding.flaw.as_ref().map(|(_, fix)| format!("Fix: {fix}"));
            for paragraph in [Some(&finding.text), fix.as_ref()].into_iter().flatten() {
                for line in wrap(&escape(paragraph), TEXT_WIDTH) {
                    let (level, check) = std::mem::take(&mut columns);
                    writeln!(out, "{level:4}  {check:14}  {line}")?;
                }
            }
        }
        writeln!(out, "\n{}", escape(&self.verdict))
    }

    pub(super) fn to_json(&self) -> Value {
        let findings = self.findings.iter().map(|finding| {
            let fix = finding.flaw.as_ref().map(|(_, fix)| fix);
            json!({ "check": finding.check, "level": finding.level(), "text": finding.text, "fix": fix })
        });
        json!({ "ok": !self.has_failed(), "verdict": self.verdict, "findings": Value::from_iter(findings) })
    }
}
