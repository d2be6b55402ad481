// Writes the folder for `jobctl preflight --registry schemas` from a Go worker's types.
package main

import (
	"encoding/json"
	"log"
	"net/url"
	"os"

	"example.com/shop/jobs"
	"github.com/invopop/jsonschema"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	check(os.RemoveAll("schemas")) // a removed kind must lose its file
	check(os.Mkdir("schemas", 0o755))
	// encoding/json ignores unknown and missing fields, and takes null for any field.
	reflector := jsonschema.Reflector{AllowAdditionalProperties: true, RequiredFromJSONSchemaTags: true}
	for _, args := range jobs.All {
		schema := reflector.Reflect(args)
		for _, each := range schema.Definitions {
			for field := each.Properties.Oldest(); field != nil; field = field.Next() {
				field.Value = &jsonschema.Schema{AnyOf: []*jsonschema.Schema{field.Value, {Type: "null"}}}
			}
		}
		text, err := json.MarshalIndent(schema, "", "  ")
		check(err)
		check(os.WriteFile("schemas/"+url.PathEscape(args.Kind())+".json", text, 0o644))
	}
}
