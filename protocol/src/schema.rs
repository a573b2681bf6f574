//! Implements OpenAPI schemas for the types whose JSON form differs from their fields.

use utoipa::{
    PartialSchema, ToSchema,
    openapi::{ObjectBuilder, RefOr, Schema, Type},
};

use crate::{Document, Hidden, Image, Label, LeaseId, OfferId, PeerKey, Usdc, WorkPath};

fn text() -> ObjectBuilder {
    ObjectBuilder::new().schema_type(Type::String)
}

macro_rules! string_schemas {
    ($($name:ident, $pattern:expr, $words:literal;)*) => {$(
        impl PartialSchema for $name {
            fn schema() -> RefOr<Schema> {
                let pattern: Option<&str> = $pattern;
                text().pattern(pattern).description(Some($words)).into()
            }
        }

        impl ToSchema for $name {}
    )*};
}

string_schemas! {
    Usdc, Some(r"^[0-9]+(\.[0-9]{1,6})?$"), "An amount of USDC.";
    PeerKey, Some("^12D3KooW[1-9A-HJ-NP-Za-km-z]{44}$"), "A libp2p peer id.";
    OfferId, Some("^[0-9a-f]{16}$"), "Names one shape of hardware on one host.";
    LeaseId, Some("^[0-9a-f]{16}$"), "Names a lease.";
    Label, None, "Untrusted text of 1 to 128 bytes, with no control character.";
    Image, None, "An image's name, as Docker reads it.";
    WorkPath, None, "A path in the work folder, with no `..`.";
    Hidden, None, "Text that is neither stored nor shown.";
}

impl PartialSchema for Document {
    fn schema() -> RefOr<Schema> {
        let words =
            "Terms or a receipt: readable fields, and in `signed` the signed bytes in base64.";
        let fields = ObjectBuilder::new().property("provider", text()).property("signed", text());
        fields.required("provider").required("signed").description(Some(words)).into()
    }
}

impl ToSchema for Document {}
