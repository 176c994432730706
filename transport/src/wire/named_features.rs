//! The features that applications and the layers above offer by name, and how two offers are matched.

use std::collections::BTreeMap;

use super::user_data::UserData;
use crate::error::{Error, ErrorKind, Result};

/// The longest name: a refusal that names a feature must fit in a rejection's 116 bytes.
pub(super) const MAX_NAME: usize = 48;

/// What one end offers under one name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Feature {
    pub(crate) value: UserData,
    /// This end connects only to a peer that offers the feature too.
    pub(crate) required: bool,
}

/// One end's features, by name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct NamedFeatures(BTreeMap<String, Feature>);

/// Names appear in errors and logs, so they are plain text.
pub(super) fn is_valid_name(name: &str) -> bool {
    (1..=MAX_NAME).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./".contains(&byte))
}

impl NamedFeatures {
    /// Adds a feature, and returns the one that it replaces.
    pub(crate) fn insert(&mut self, name: &str, feature: Feature) -> Option<Feature> {
        self.0.insert(name.to_owned(), feature)
    }

    /// The value of the feature called `name`, if there is one.
    pub(crate) fn value(&self, name: &str) -> Option<&[u8]> {
        self.0.get(name).map(|feature| &*feature.value)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&String, &Feature)> {
        self.0.iter()
    }

    /// The features of `self` whose names `other` has too.
    pub(crate) fn shared_with(&self, other: &Self) -> Self {
        let shared = self.iter().filter(|(name, _)| other.0.contains_key(*name));
        Self(shared.map(|(name, feature)| (name.clone(), feature.clone())).collect())
    }

    fn first_requirement_unmet_by(&self, other: &Self) -> Option<&str> {
        let missing =
            self.iter().find(|(name, feature)| feature.required && !other.0.contains_key(*name));
        missing.map(|(name, _)| name.as_str())
    }
}

/// Fails if either end requires a feature that the other lacks.
pub(crate) fn check_requirements(client: &NamedFeatures, listener: &NamedFeatures) -> Result<()> {
    let text = if let Some(name) = client.first_requirement_unmet_by(listener) {
        format!("the listener lacks the feature {name}, which the client requires")
    } else if let Some(name) = listener.first_requirement_unmet_by(client) {
        format!("the client lacks the feature {name}, which the listener requires")
    } else {
        return Ok(());
    };
    Err(Error::new(ErrorKind::Incompatible, text))
}

/// For a client: checks that the listener's `answer` holds only features from `offer`, and all the
/// required ones.
pub(crate) fn check_answer(offer: &NamedFeatures, answer: &NamedFeatures) -> Result<()> {
    if answer.0.keys().any(|name| !offer.0.contains_key(name)) {
        return Err(Error::protocol("a feature that was not offered"));
    }
    check_requirements(offer, answer)
}
