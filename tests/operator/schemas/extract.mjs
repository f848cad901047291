// Prints foreign.json: the schemas of other projects' kinds, as the MIT-licensed kubernetes-models packages give them.
// Run a copy of this file in an empty folder, after:
//   npm install @kubernetes-models/{argo-cd@2.4.0,flux-cd@2.2.1,gateway-api@0.5.1,keda@0.3.2,prometheus-operator@4.0.0}
import Ajv from "ajv";

const MODULES = [
  "argo-cd/argoproj.io/v1alpha1/Application",
  "flux-cd/kustomize.toolkit.fluxcd.io/v1/Kustomization",
  "flux-cd/source.toolkit.fluxcd.io/v1/GitRepository",
  "gateway-api/gateway.networking.k8s.io/v1/HTTPRoute",
  "keda/keda.sh/v1alpha1/ScaledObject",
  "prometheus-operator/monitoring.coreos.com/v1/PodMonitor",
  "prometheus-operator/monitoring.coreos.com/v1/PrometheusRule",
];

// A model registers its schemas with a validator of the package's own, which is not exported.
const schemas = {};
Ajv.prototype.addSchema = (schema, id) => (schemas[id] = schema);

const withoutRefs = (schema) =>
  JSON.parse(JSON.stringify(schema), (_, value) =>
    value?.$ref ? withoutRefs(schemas[value.$ref.replace("#", "")]) : value,
  );

const lines = [];
for (const path of MODULES) {
  const [, group, version, kind] = path.split("/");
  const model = (await import(`@kubernetes-models/${path}`))[kind];
  try {
    new model({}).validate(); // which registers its schema
  } catch {}
  const schema = Object.values(schemas).find((each) => each.properties?.kind?.enum?.[0] === kind);
  lines.push(`"${group}/${version} ${kind}": ${JSON.stringify(withoutRefs(schema.properties.spec))}`);
}
console.log(`{\n${lines.join(",\n")}\n}`);
