// A decoder for `jobctl decode --registry exec:./decoder`, which judges jobs by a Go worker's types.
package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"os"

	"example.com/shop/jobs"
)

// The kinds that the worker registers, and any aliases.
var kinds = map[string]func() any{
	jobs.SendEmail{}.Kind(): func() any { return new(jobs.SendEmail) },
	jobs.Resize{}.Kind():    func() any { return new(jobs.Resize) },
}

func judge(kind string, payload []byte) (verdict, detail string) {
	newArgs, known := kinds[kind]
	if !known {
		return "no-handler", "no worker has this kind"
	}
	// An error's own text may quote a value, so only the field is named.
	if err := json.Unmarshal(payload, newArgs()); err != nil {
		if wrong := new(json.UnmarshalTypeError); errors.As(err, &wrong) {
			return "undecodable", "wrong type for the field " + wrong.Field
		}
		return "undecodable", "a field does not decode"
	}
	// Go drops a field that the type lacks, and the job then runs with a zero value.
	var fields map[string]json.RawMessage
	json.Unmarshal(payload, &fields)
	delete(fields, "_v")
	payload, _ = json.Marshal(fields)
	strict := json.NewDecoder(bytes.NewReader(payload))
	strict.DisallowUnknownFields()
	if err := strict.Decode(newArgs()); err != nil {
		return "lossy", err.Error()
	}
	return "ok", ""
}

func main() {
	in, out := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	for {
		var job struct {
			Kind    string `json:"wire_name"`
			Payload []byte `json:"payload_base64"`
		}
		if in.Decode(&job) != nil {
			return
		}
		verdict, detail := judge(job.Kind, job.Payload)
		out.Encode(map[string]string{"verdict": verdict, "detail": detail})
	}
}
