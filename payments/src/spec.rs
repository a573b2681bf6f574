//! Names a chain, its token and its RPC servers, as a network file does.

use std::{fmt, str::FromStr};

use alloy::{
    primitives::Address,
    sol_types::{Eip712Domain, eip712_domain},
};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use url::Url;

use crate::abi;

const MAX_ENDPOINTS: usize = 8;

/// A chain and its payment token, as configured in a network file.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ChainSpec {
    /// The EIP-155 chain id.
    pub id: u64,
    /// Its JSON-RPC servers.
    pub rpc: Endpoints,
    /// USDC's address.
    pub token: Address,
    /// The name in the token's EIP-712 domain.
    pub token_name: String,
    /// The version in the token's EIP-712 domain.
    pub token_version: String,
}

impl ChainSpec {
    /// Base's chain id.
    pub const BASE_ID: u64 = 8453;

    /// The placeholder for a network without a chain. No real chain has id 0, so signatures made
    /// for it are valid nowhere else.
    #[expect(clippy::expect_used, reason = "the address is a constant")]
    pub fn none() -> Self {
        let (token_name, token_version) = ("showback".to_owned(), "1".to_owned());
        let rpc = Url::parse("none:").expect("it is a URL").into();
        Self { id: 0, rpc, token: Address::ZERO, token_name, token_version }
    }

    /// The chain's CAIP-2 id, which x402 uses.
    pub fn caip2(&self) -> String {
        format!("eip155:{}", self.id)
    }

    /// Whether `address` is one of the known contracts. Tokens transferred directly to it are lost.
    pub fn is_contract(&self, address: Address) -> bool {
        [self.token, abi::ESCROW, abi::COLLECTOR, abi::MULTICALL].contains(&address)
    }

    pub(crate) fn escrow_domain(&self) -> Eip712Domain {
        eip712_domain! {
            name: "x402 Batch Settlement",
            version: "1",
            chain_id: self.id,
            verifying_contract: abi::ESCROW,
        }
    }

    pub(crate) fn token_domain(&self) -> Eip712Domain {
        eip712_domain! {
            name: self.token_name.clone(),
            version: self.token_version.clone(),
            chain_id: self.id,
            verifying_contract: self.token,
        }
    }
}

/// One or more servers of one chain. The first is used until it fails, and then the next.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Endpoints(Vec<Url>);

impl Endpoints {
    fn parse<'a>(texts: impl Iterator<Item = &'a str>) -> Result<Self, String> {
        let url = |text: &str| match Url::parse(text) {
            Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(url),
            Ok(_) => Err("an RPC address begins with http:// or https://".to_owned()),
            Err(error) => Err(format!("an RPC address is not a URL: {error}")),
        };
        let texts = texts.map(str::trim).filter(|text| !text.is_empty());
        let urls = texts.map(url).collect::<Result<Vec<_>, _>>()?;
        let fits = (1..=MAX_ENDPOINTS).contains(&urls.len());
        fits.then_some(Self(urls)).ok_or(format!("name 1 to {MAX_ENDPOINTS} RPC addresses"))
    }

    /// The URLs, in failover order. There is at least one.
    pub fn urls(&self) -> &[Url] {
        &self.0
    }
}

impl From<Url> for Endpoints {
    fn from(url: Url) -> Self {
        Self(vec![url])
    }
}

/// Splits at commas, except for a comma inside a URL.
impl FromStr for Endpoints {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut urls: Vec<String> = Vec::new();
        for part in text.trim_end_matches([',', ' ']).split(',') {
            match urls.last_mut() {
                Some(url) if !part.contains("://") => url.extend([",", part]),
                _ => urls.push(part.to_owned()),
            }
        }
        Self::parse(urls.iter().map(String::as_str))
    }
}

impl fmt::Display for Endpoints {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.0.iter().map(Url::as_str)).join(","))
    }
}

impl Serialize for Endpoints {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match &self.0[..] {
            [only] => only.serialize(to),
            all => all.serialize(to),
        }
    }
}

impl<'de> Deserialize<'de> for Endpoints {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "an RPC address, or a list of them")]
        enum Written {
            One(String),
            Several(Vec<String>),
        }
        match Written::deserialize(from)? {
            Written::One(text) => text.parse(),
            Written::Several(texts) => Self::parse(texts.iter().map(String::as_str)),
        }
        .map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_is_split_only_between_addresses() {
        let count = |text: &str| text.parse::<Endpoints>().map(|it| it.urls().len());
        assert_eq!(count("https://a.example, http://b.example:8545,"), Ok(2));
        assert_eq!(count("https://a.example/?keys=1,2"), Ok(1));
        assert!(count("wss://a.example").is_err_and(|why| why.contains("http://")));
        assert!(count("").is_err_and(|why| why.contains("1 to 8")));
    }
}
