//! The doctor's findings. A warning or a failure cannot be made without its fix.

use std::fmt::Display;
use std::io::{self, Write};

use serde_json::{Value, json};

use crate::text::{escape, wrap};

/// The width of a finding's text. With the two columns before it, a line fits a terminal of 100.
const TEXT_WIDTH: usize = 78;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Severity {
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
    /// `None` if the check passed.
    defect: Option<Defect>,
}

#[derive(Debug)]
struct Defect {
    severity: Severity,
    fix: String,
}

impl Finding {
    fn has_severity(&self, severity: Severity) -> bool {
        self.defect.as_ref().is_some_and(|defect| defect.severity == severity)
    }

    fn fix(&self) -> Option<&str> {
        Some(&self.defect.as_ref()?.fix)
    }

    /// The word in the first column, and the `level` in JSON.
    fn level(&self) -> &'static str {
        match self.defect.as_ref().map(|defect| defect.severity) {
            None => "ok",
            Some(Severity::Note) => "note",
            Some(Severity::Warning) => "warn",
            Some(Severity::Failure) => "fail",
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct DoctorReport {
    findings: Vec<Finding>,
    summary: String,
}

impl DoctorReport {
    pub(super) fn ok(&mut self, check: &'static str, text: impl Display) {
        self.findings.push(Finding { check, text: text.to_string(), defect: None });
    }

    pub(super) fn problem(
        &mut self,
        severity: Severity,
        check: &'static str,
        text: impl Display,
        fix: impl Display,
    ) {
        let defect = Some(Defect { severity, fix: fix.to_string() });
        self.findings.push(Finding { check, text: text.to_string(), defect });
    }

    pub(super) fn append(&mut self, other: Self) {
        self.findings.extend(other.findings);
    }

    /// Turns failures into warnings.
    pub(super) fn downgrade_failures(&mut self) {
        for defect in self.findings.iter_mut().filter_map(|finding| finding.defect.as_mut()) {
            if defect.severity == Severity::Failure {
                defect.severity = Severity::Warning;
            }
        }
    }

    pub(super) fn has_failed(&self) -> bool {
        self.findings.iter().any(|finding| finding.has_severity(Severity::Failure))
    }

    pub(super) fn with_summary(self, summary: String) -> Self {
        Self { summary, ..self }
    }

    pub(super) fn print(&self, out: &mut impl Write) -> io::Result<()> {
        for finding in &self.findings {
            let mut lines = wrap(&escape(&finding.text), TEXT_WIDTH);
            if let Some(fix) = finding.fix() {
                lines.extend(wrap(&escape(format!("Fix: {fix}")), TEXT_WIDTH));
            }
            for (index, line) in lines.iter().enumerate() {
                let (level, check) =
                    if index == 0 { (finding.level(), finding.check) } else { ("", "") };
                writeln!(out, "{level:4}  {check:14}  {line}")?;
            }
        }
        writeln!(out, "\n{}", escape(&self.summary))
    }

    pub(super) fn to_json(&self) -> Value {
        let findings = self.findings.iter().map(|finding| {
            json!({ "check": finding.check, "level": finding.level(), "text": finding.text, "fix": finding.fix() })
        });
        json!({ "ok": !self.has_failed(), "verdict": self.summary, "findings": Value::from_iter(findings) })
    }
}
