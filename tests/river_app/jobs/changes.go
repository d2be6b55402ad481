package jobs

import (
	"errors"
	"os"

	"github.com/invopop/jsonschema"
)

// The kind "order" as several releases have it. SHOP_CHANGE says which release this is.

type order struct{}

func (order) Kind() string { return "order" }

type Order struct {
	order
	Note  string   `json:"note"`
	Speed string   `json:"speed" jsonschema:"enum=slow,enum=fast"`
	Tags  []string `json:"tags"`
}

type OrderWithOptional struct {
	Order
	Gift *bool `json:"gift,omitempty"`
}

// Go has no required field: this is the nearest thing, and a job without it gets the zero value.
type OrderWithRequired struct {
	Order
	Count int `json:"count"`
}

type OrderRenamed struct {
	order
	Remark string   `json:"remark"`
	Speed  string   `json:"speed" jsonschema:"enum=slow,enum=fast"`
	Tags   []string `json:"tags"`
}

type OrderRetyped struct {
	order
	Note  int      `json:"note"`
	Speed string   `json:"speed" jsonschema:"enum=slow,enum=fast"`
	Tags  []string `json:"tags"`
}

type OrderOnlySlow struct {
	order
	Note  string   `json:"note"`
	Speed onlySlow `json:"speed"`
	Tags  []string `json:"tags"`
}

type OrderMoved struct{ Order }

func (OrderMoved) Kind() string { return "billing.order" }

type Refund struct {
	Cents int `json:"cents"`
}

func (Refund) Kind() string { return "refund" }

type onlySlow string

func (s *onlySlow) UnmarshalText(text []byte) error {
	if *s = onlySlow(text); *s != "slow" {
		return errors.New("unknown speed")
	}
	return nil
}

func (onlySlow) JSONSchema() *jsonschema.Schema {
	return &jsonschema.Schema{Type: "string", Enum: []any{"slow"}}
}

// ThisOrder is nil in a release that has no handler for the kind.
var ThisOrder = map[string]Args{
	"none":               Order{},
	"add-handler":        Order{},
	"move-handler":       OrderMoved{},
	"add-optional":       OrderWithOptional{},
	"add-required":       OrderWithRequired{},
	"rename":             OrderRenamed{},
	"change-type":        OrderRetyped{},
	"remove-enum-member": OrderOnlySlow{},
}[os.Getenv("SHOP_CHANGE")]

var HasRefund = os.Getenv("SHOP_CHANGE") == "add-handler"

func init() {
	if ThisOrder != nil {
		All = append(All, ThisOrder)
	}
	if HasRefund {
		All = append(All, Refund{})
	}
}
