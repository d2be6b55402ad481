// Package jobs holds the argument types that the worker and examples/decoder.go share.
package jobs

type SendEmail struct {
	To      string `json:"to"`
	Subject string `json:"subject"`
}

func (SendEmail) Kind() string { return "send-email" }

type Resize struct {
	Width int `json:"width"`
}

func (Resize) Kind() string { return "resize" }
